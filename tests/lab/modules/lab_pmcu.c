// SPDX-License-Identifier: GPL-2.0 OR MIT
/*
 * A stand-in for HiSilicon's PMCU, with the sysfs files, AUX stream and traps that docs/pmcu.md describes.
 * Load this only in a test guest.
 *
 * hisi_pmcu_sccl1 watches CPUs 0-1 and hisi_pmcu_sccl3 CPUs 2-3. A die's two CPUs sit in slots 4 and 9,
 * whose order the transposition reverses; with every_slot=1, all slots count. Each millisecond, slot S of
 * die D counts (E + 1)(S + 1)D of event E and 1000(S + 1)D cycles. Its context id is 1000D + 10S, plus 1 in
 * odd samples. Switching events takes 20 us.
 */
#include <linux/ctype.h>
#include <linux/hrtimer.h>
#include <linux/module.h>
#include <linux/perf_event.h>
#include <linux/slab.h>

#define MAX_EVENTS 240
#define MAX_PERIOD_MS 85899
#define PADDING_EVENT 0xc000
#define CLUSTER_SLOTS 8
#define SWITCH_NS 20000
#define JUNK 0xa5 /* in every byte that the real unit leaves unwritten */

static int clusters = 3;
static bool compatible, every_slot, single_pages;
module_param(clusters, int, 0444);
module_param(compatible, bool, 0444);
module_param(every_slot, bool, 0444);
module_param(single_pages, bool, 0444); /* as on kernels that give large chunks only to PMUs that ask */

struct header {
	u32 buffer_size, nr_pmu, nr_cpu, comp_mode, subsample_size, nr_subsample, nr_event;
	u32 events[MAX_EVENTS];
};

struct area {
	void **pages;
	int nr_pages;
};

struct die {
	struct pmu pmu;
	const char *name;
	int id, first_cpu;
	u32 user_events[MAX_EVENTS], nr_user_events;

	struct perf_output_handle handle;
	struct hrtimer timer;
	struct area *area; /* set while the handle is open */
	struct header header;
	u32 period_ms, pending, batch, samples;
	u8 *chunk;
	u32 chunk_size, used;
};

static struct die dies[] = {
	{ .name = "hisi_pmcu_sccl1", .id = 1, .first_cpu = 0 },
	{ .name = "hisi_pmcu_sccl3", .id = 3, .first_cpu = 2 },
};

#define to_die(p) container_of(p, struct die, pmu)
#define die_of_device(dev) to_die((struct pmu *)dev_get_drvdata(dev))

/* sysfs */

static ssize_t cpumask_show(struct device *dev, struct device_attribute *attr, char *buf)
{
	return sysfs_emit(buf, "0\n");
}

static ssize_t monitored_cpus_show(struct device *dev, struct device_attribute *attr, char *buf)
{
	struct die *die = die_of_device(dev);

	return sysfs_emit(buf, "%d-%d\n", die->first_cpu, die->first_cpu + 1);
}

static ssize_t user_events_show(struct device *dev, struct device_attribute *attr, char *buf)
{
	struct die *die = die_of_device(dev);
	int at = 0, i;

	for (i = 0; i < die->nr_user_events; i++)
		at += sysfs_emit_at(buf, at, "0x%04x\n", die->user_events[i]);
	return at;
}

static ssize_t user_events_store(struct device *dev, struct device_attribute *attr, const char *buf, size_t len)
{
	struct die *die = die_of_device(dev);
	char *at = skip_spaces(buf);

	for (die->nr_user_events = 0; isxdigit(*at) && die->nr_user_events < MAX_EVENTS; at = skip_spaces(at)) {
		unsigned long id = simple_strtoul(at, &at, 16);

		if (id > U16_MAX || isalpha(*at)) {
			die->nr_user_events = 0;
			return -EINVAL;
		}
		die->user_events[die->nr_user_events++] = id;
	}
	return len;
}

static DEVICE_ATTR_ADMIN_RO(cpumask);
static DEVICE_ATTR_ADMIN_RO(monitored_cpus);
static DEVICE_ATTR_ADMIN_RW(user_events);
static struct attribute *files[] = {
	&dev_attr_cpumask.attr, &dev_attr_monitored_cpus.attr, &dev_attr_user_events.attr, NULL
};
PMU_FORMAT_ATTR(nr_sample, "config:0-31");
PMU_FORMAT_ATTR(sample_period_ms, "config:32-63");
PMU_FORMAT_ATTR(pmccfiltr, "config1:0-7");
static struct attribute *formats[] = {
	&format_attr_nr_sample.attr, &format_attr_sample_period_ms.attr, &format_attr_pmccfiltr.attr, NULL
};
static const struct attribute_group file_group = { .attrs = files };
static const struct attribute_group format_group = { .name = "format", .attrs = formats };
static const struct attribute_group *groups[] = { &file_group, &format_group, NULL };

/* The stream */

static u32 sample_size(struct die *die)
{
	return die->header.subsample_size * die->header.nr_subsample;
}

static void write_subsample(struct die *die, const u32 *events)
{
	u32 slots = die->header.nr_cpu, *contexts = (u32 *)(die->chunk + die->used);
	u64 *counts = (u64 *)(contexts + 2 * slots);
	int at, k;

	memset(contexts, 0, die->header.subsample_size);
	for (at = 0; at < slots; at++) {
		int slot = CLUSTER_SLOTS * (at % clusters) + at / clusters;
		u64 weight = (u64)(slot + 1) * die->id * die->period_ms;

		if (!every_slot && slot != 4 && slot != 9)
			continue;
		contexts[slots + at] = 1000 * die->id + 10 * slot + die->samples % 2;
		for (k = 0; k < die->header.nr_pmu; k++)
			counts[k * slots + at] = (events[k] + 1) * weight;
		if (!compatible)
			counts[k * slots + at] = 1000 * weight;
	}
	die->used += die->header.subsample_size;
}

/* Take the physically contiguous pages at the head, if the reader has finished with them. */
static bool open_chunk(struct die *die, struct perf_event *event)
{
	struct page *page;

	die->area = perf_aux_output_begin(&die->handle, event);
	if (!die->area)
		return false;
	die->chunk = die->area->pages[die->handle.head / PAGE_SIZE % die->area->nr_pages];
	page = virt_to_page(die->chunk);
	die->chunk_size = PAGE_SIZE << (PagePrivate(page) ? page_private(page) : 0);
	die->used = 0;
	if (die->handle.size < die->chunk_size) {
		perf_aux_output_flag(&die->handle, PERF_AUX_FLAG_TRUNCATED);
		perf_aux_output_end(&die->handle, 0);
		die->area = NULL;
	}
	return die->area;
}

static void close_chunk(struct die *die, u32 size)
{
	perf_aux_output_end(&die->handle, size);
	die->area = NULL;
}

static u64 plan_batch_ns(struct die *die)
{
	u32 most = 255 * (MAX_EVENTS / die->header.nr_event);

	die->batch = min3(most, (die->chunk_size - die->used) / sample_size(die), die->pending);
	return (u64)die->batch * die->header.nr_subsample * ((u64)die->period_ms * NSEC_PER_MSEC + SWITCH_NS);
}

/* Only a complete batch is accounted for, and only a full chunk moves the head. */
static enum hrtimer_restart batch_done(struct hrtimer *timer)
{
	struct die *die = container_of(timer, struct die, timer);
	struct perf_event *event = die->handle.event;
	int s;

	for (; die->batch; die->batch--, die->pending--, die->samples++)
		for (s = 0; s < die->header.nr_subsample; s++)
			write_subsample(die, die->header.events + s * die->header.nr_pmu);
	if (!die->pending)
		return HRTIMER_NORESTART;
	if (die->chunk_size - die->used < sample_size(die)) {
		memset(die->chunk + die->used, JUNK, die->chunk_size - die->used);
		close_chunk(die, die->chunk_size);
		if (!open_chunk(die, event))
			return HRTIMER_NORESTART;
	}
	hrtimer_set_expires(timer, ktime_add_ns(ktime_get(), plan_batch_ns(die)));
	return HRTIMER_RESTART;
}

static void fill_header(struct die *die)
{
	struct header *header = &die->header;
	int i;

	header->buffer_size = die->chunk_size;
	header->nr_pmu = min(die->nr_user_events, compatible ? 5u : 8u);
	header->nr_cpu = CLUSTER_SLOTS * clusters;
	header->comp_mode = compatible;
	header->subsample_size = 8 * header->nr_cpu * (header->nr_pmu + 2 - compatible);
	header->nr_subsample = DIV_ROUND_UP(die->nr_user_events, header->nr_pmu);
	header->nr_event = header->nr_subsample * header->nr_pmu;
	for (i = 0; i < header->nr_event; i++)
		header->events[i] = i < die->nr_user_events ? die->user_events[i] : PADDING_EVENT;
}

/* The PMU */

static void pmcu_start(struct perf_event *event, int flags)
{
	struct die *die = to_die(event->pmu);
	u32 header_size;

	/* The real driver divides by zero. A call trace fails the scenario too. */
	if (WARN(!die->nr_user_events, "enabled with an empty event list") || !open_chunk(die, event))
		return;
	fill_header(die);
	header_size = offsetof(struct header, events) + die->header.nr_event * sizeof(u32);
	die->used = ALIGN(header_size, 16);
	if (die->handle.head || die->used + sample_size(die) > die->chunk_size) {
		close_chunk(die, 0);
		return;
	}
	memset(die->chunk, JUNK, die->used);
	memcpy(die->chunk, &die->header, header_size);
	die->pending = (u32)event->attr.config ?: 128;
	die->period_ms = event->attr.config >> 32 ?: 3;
	die->samples = 0;
	event->hw.state = 0;
	hrtimer_start(&die->timer, plan_batch_ns(die), HRTIMER_MODE_REL_PINNED_HARD);
}

static void pmcu_stop(struct perf_event *event, int flags)
{
	struct die *die = to_die(event->pmu);

	if (event->hw.state)
		return;
	event->hw.state = PERF_HES_STOPPED;
	hrtimer_cancel(&die->timer);
	if (die->area)
		close_chunk(die, die->used);
}

static int pmcu_add(struct perf_event *event, int flags)
{
	event->hw.state = PERF_HES_STOPPED;
	if (!(flags & PERF_EF_START))
		return 0;
	pmcu_start(event, flags);
	return event->hw.state ? -EIO : 0;
}

static void pmcu_read(struct perf_event *event)
{
}

static int pmcu_init(struct perf_event *event)
{
	if (event->attr.type != event->pmu->type)
		return -ENOENT;
	if (event->cpu < 0 || (event->attach_state & PERF_ATTACH_TASK) || event->attr.config >> 32 > MAX_PERIOD_MS)
		return -EINVAL;
	event->cpu = 0;
	return to_die(event->pmu)->area ? -EBUSY : 0;
}

static void *pmcu_setup_aux(struct perf_event *event, void **pages, int nr_pages, bool overwrite)
{
	struct area *area = overwrite ? NULL : kmalloc(sizeof(*area), GFP_KERNEL);

	if (area)
		*area = (struct area){ pages, nr_pages };
	return area;
}

static void pmcu_free_aux(void *area)
{
	kfree(area);
}

static int __init lab_init(void)
{
	struct die *die;
	int err;

	for (die = dies; die < dies + ARRAY_SIZE(dies); die++) {
		die->pmu = (struct pmu){
			.module = THIS_MODULE, .task_ctx_nr = perf_invalid_context, .attr_groups = groups,
			.capabilities = PERF_PMU_CAP_EXCLUSIVE | PERF_PMU_CAP_ITRACE |
					(single_pages ? 0 : PERF_PMU_CAP_AUX_NO_SG),
			.event_init = pmcu_init, .add = pmcu_add, .del = pmcu_stop, .read = pmcu_read,
			.start = pmcu_start, .stop = pmcu_stop, .setup_aux = pmcu_setup_aux, .free_aux = pmcu_free_aux,
		};
		hrtimer_init(&die->timer, CLOCK_MONOTONIC, HRTIMER_MODE_REL_PINNED_HARD);
		die->timer.function = batch_done;
		err = perf_pmu_register(&die->pmu, die->name, -1);
		if (err) {
			while (die-- > dies)
				perf_pmu_unregister(&die->pmu);
			return err;
		}
	}
	return 0;
}

static void __exit lab_exit(void)
{
	struct die *die;

	for (die = dies; die < dies + ARRAY_SIZE(dies); die++)
		perf_pmu_unregister(&die->pmu);
}

module_init(lab_init);
module_exit(lab_exit);
MODULE_DESCRIPTION("A stand-in for HiSilicon's PMCU, for tests");
MODULE_LICENSE("GPL");
