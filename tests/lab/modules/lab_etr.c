// SPDX-License-Identifier: MIT OR GPL-2.0
/*
 * A trace PMU with cs_etm's files in sysfs, whose sink behaves as a shared ETR does. Load it only in a guest.
 *
 * - The sink fills a private circular buffer and has no interrupt.
 * - Only the last source to stop copies it, into its own ring.
 * - If it wrapped, or the ring had less room when that source started, the newest bytes are kept, a barrier
 *   overwrites the first frame, and the block is TRUNCATED, for which the perf core disables the event.
 * - One thread owns the sink while it is in use. Another's events fail to start.
 *
 * While a source runs, it writes one 16-byte frame for each tick of the monotonic clock: its trace id, then
 * the tick's number in the odd bytes. So the ticks that are absent from a recording are exactly what it lost.
 * Frames written to the PMU's file `replay` are played instead, once, one for each tick.
 *
 * With per_cpu=1 each CPU has a sink of its own, with an interrupt and no frames, as TRBE and SPE have.
 */
#include <linux/hrtimer.h>
#include <linux/module.h>
#include <linux/perf_event.h>
#include <linux/slab.h>
#include <linux/version.h>
#include <linux/vmalloc.h>

#define REPORTS_IDS (LINUX_VERSION_CODE >= KERNEL_VERSION(6, 3, 0)) /* before, ids were fixed */
#define CPUS 4
#define SINK_BYTES (4 << 20) /* of which it uses as much as a ring has */
#define REPLAY_BYTES (2 << 20)
#define BARRIER 0x7fffffff7fffffffULL
#define INTERRUPT_NS (5 * NSEC_PER_MSEC)
#define AUTOFDO_ID 0xa7c3dddd
#define SINK_ID 0x5eed0001

static char *name = "cs_etm";
module_param(name, charp, 0444);
static bool per_cpu;
module_param(per_cpu, bool, 0444);
static uint first_id = 0x10; /* CPU N has this plus 2N */
#if REPORTS_IDS
module_param(first_id, uint, 0444);
#endif
static uint tick_ns = 40000;
module_param(tick_ns, uint, 0444);
static uint sparseness = 1; /* a power of two: write for only one tick in so many */
module_param(sparseness, uint, 0644);
static ulong filter_start, filter_size; /* of the filter that the perf core resolved last */
module_param(filter_start, ulong, 0444);
module_param(filter_size, ulong, 0444);

struct frame { u64 low, high; };

struct sink {
	struct frame *frames;
	u64 capacity, written;
	u64 tick; /* the first that is not yet written */
	unsigned long sources; /* a bit for each CPU that runs */
	uint strobe_period;
	pid_t owner;
};

struct area {
	void **pages;
	u64 capacity; /* in frames, as are all sizes here */
	pid_t owner;
	unsigned long id_reported;
};

struct source {
	struct perf_output_handle handle;
	struct hrtimer interrupt;
};

static struct pmu pmu;
static struct sink sinks[CPUS];
static struct source sources[CPUS];
static DEFINE_RAW_SPINLOCK(lock);
static struct frame *replay;
static u64 replay_frames, replay_first_tick;

static struct sink *sink_of(int cpu)
{
	return &sinks[per_cpu ? cpu : 0];
}

static u64 in_odd_bytes(u32 value)
{
	u64 wide = value;

	wide = (wide | wide << 16) & 0x0000ffff0000ffffULL;
	return ((wide | wide << 8) & 0x00ff00ff00ff00ffULL) << 8;
}

static void emit(struct sink *sink, struct frame frame)
{
	sink->frames[sink->written++ & (sink->capacity - 1)] = frame;
}

/* Write what the running sources have produced since the last call. */
static void catch_up(struct sink *sink)
{
	u64 now = ktime_get_ns() / tick_ns, tick;
	int cpu;

	for (tick = sink->tick; sink->sources && tick < now; tick++) {
		if (replay_frames) {
			replay_first_tick = replay_first_tick ?: tick;
			if (tick - replay_first_tick < replay_frames)
				emit(sink, replay[tick - replay_first_tick]);
		} else if (!(tick & (sink->strobe_period * sparseness - 1))) {
			for (cpu = 0; cpu < CPUS; cpu++)
				if (sink->sources >> cpu & 1)
					emit(sink, (struct frame){
						in_odd_bytes(tick) | (first_id + 2 * cpu) << 1 | 1,
						in_odd_bytes(tick >> 32) });
		}
	}
	sink->tick = now;
}

/* Copy the sink into the ring of this handle, and return the bytes copied. */
static unsigned long flush(struct sink *sink, struct perf_output_handle *handle)
{
	struct area *area = perf_get_aux(handle);
	u64 count = min3(sink->written, sink->capacity, (u64)handle->size / sizeof(struct frame)), i;
	bool lost = count < sink->written;

	for (i = 0; i < count; i++) {
		u64 at = ((handle->head / sizeof(struct frame) + i) & (area->capacity - 1)) * sizeof(struct frame);
		struct frame *to = area->pages[at / PAGE_SIZE] + at % PAGE_SIZE;

		if (per_cpu)
			*to = sink->frames[i];
		else if (lost && !i)
			*to = (struct frame){ BARRIER, BARRIER };
		else
			*to = sink->frames[(sink->written - count + i) & (sink->capacity - 1)];
	}
	sink->written = 0;
	if (lost)
		perf_aux_output_flag(handle, PERF_AUX_FLAG_TRUNCATED);
	if (per_cpu)
		perf_aux_output_flag(handle, PERF_AUX_FLAG_CORESIGHT_FORMAT_RAW);
	return count * sizeof(struct frame);
}

static void etr_start(struct perf_event *event, int flags)
{
	static const uint presets[] = { 1, 2, 4, 8, 16, 64, 128, 512, 1024, 4096 };
	int cpu = smp_processor_id();
	struct source *source = &sources[cpu];
	struct sink *sink = sink_of(cpu);
	struct area *area = perf_aux_output_begin(&source->handle, event);
	bool busy;

	if (!area)
		return;
	perf_event_addr_filters_sync(event);
	raw_spin_lock(&lock);
	busy = sink->sources && sink->owner != area->owner;
	if (!busy) {
		catch_up(sink);
		if (!sink->sources) {
			sink->capacity = area->capacity;
			sink->owner = area->owner;
			sink->strobe_period = presets[min(event->attr.config & 0xf, 9ULL)];
		}
		sink->sources |= BIT(cpu);
	}
	raw_spin_unlock(&lock);
	if (busy) {
		perf_aux_output_flag(&source->handle, PERF_AUX_FLAG_TRUNCATED);
		perf_aux_output_end(&source->handle, 0);
		return;
	}
#if REPORTS_IDS
	if (!test_and_set_bit(cpu, &area->id_reported))
		perf_report_aux_output_id(event, first_id + 2 * cpu);
#endif
	if (per_cpu)
		hrtimer_start(&source->interrupt, INTERRUPT_NS, HRTIMER_MODE_REL_PINNED_HARD);
	event->hw.state = 0;
}

static void etr_stop(struct perf_event *event, int flags)
{
	int cpu = smp_processor_id();
	struct source *source = &sources[cpu];
	struct sink *sink = sink_of(cpu);
	unsigned long size = 0;

	if (event->hw.state)
		return;
	event->hw.state = PERF_HES_STOPPED;
	hrtimer_try_to_cancel(&source->interrupt);
	raw_spin_lock(&lock);
	catch_up(sink);
	sink->sources &= ~BIT(cpu);
	if (!sink->sources)
		size = flush(sink, &source->handle);
	raw_spin_unlock(&lock);
	perf_aux_output_end(&source->handle, size);
}

static enum hrtimer_restart on_interrupt(struct hrtimer *timer)
{
	struct perf_event *event = container_of(timer, struct source, interrupt)->handle.event;

	etr_stop(event, PERF_EF_UPDATE);
	etr_start(event, 0);
	return HRTIMER_NORESTART;
}

static int etr_add(struct perf_event *event, int flags)
{
	event->hw.state = PERF_HES_STOPPED;
	if (!(flags & PERF_EF_START))
		return 0;
	etr_start(event, flags);
	return event->hw.state ? -EINVAL : 0;
}

static void *etr_setup_aux(struct perf_event *event, void **pages, int nr_pages, bool snapshot)
{
	u32 configuration = event->attr.config2 >> 32;
	struct area *area;

	if (snapshot || nr_pages * PAGE_SIZE > SINK_BYTES || (configuration && configuration != AUTOFDO_ID))
		return NULL;
	area = kzalloc(sizeof(*area), GFP_KERNEL);
	if (!area)
		return NULL;
	area->pages = pages;
	area->capacity = nr_pages * PAGE_SIZE / sizeof(struct frame);
	area->owner = task_pid_nr(current);
	return area;
}

static void etr_free_aux(void *data)
{
	kfree(data);
}

static int etr_event_init(struct perf_event *event)
{
	return event->attr.type == pmu.type ? 0 : -ENOENT;
}

static void etr_read(struct perf_event *event)
{
}

static int etr_validate_filters(struct list_head *filters)
{
	return 0;
}

static void etr_sync_filters(struct perf_event *event)
{
	if (event->addr_filter_ranges[0].start) {
		filter_start = event->addr_filter_ranges[0].start;
		filter_size = event->addr_filter_ranges[0].size;
	}
}

/* sysfs. Every file but `replay` is a fixed text. */

struct text_file {
	struct device_attribute attr;
	const char *text;
};

static ssize_t show_text(struct device *dev, struct device_attribute *attr, char *page)
{
	return sysfs_emit(page, "%s\n", container_of(attr, struct text_file, attr)->text);
}

#define FILE(label, content) \
	(&((struct text_file[]){ { { { .name = label, .mode = 0444 }, show_text }, content } })->attr.attr)
#define DIRECTORY(label, ...) \
	(&(struct attribute_group){ .name = label, .attrs = (struct attribute *[]){ __VA_ARGS__, NULL } })

static const struct attribute_group *pmu_files[] = {
	DIRECTORY("format", FILE("preset", "config:0-3"), FILE("cycacc", "config:12"),
		  FILE("contextid", "config:14"), FILE("timestamp", "config:28"),
		  FILE("ts_enable", "config:28"), FILE("sinkid", "config2:0-31"),
		  FILE("configid", "config2:32-63")),
	DIRECTORY("events", FILE("autofdo", "configid=" __stringify(AUTOFDO_ID))),
	NULL,
};
static const struct attribute_group *sink_files[] = {
	DIRECTORY("sinks", FILE("tmc_etr0", __stringify(SINK_ID))),
	DIRECTORY("sinks", FILE("trbe0", __stringify(SINK_ID))),
};
/* A Cortex-A53's registers. With per_cpu, TRCDEVARCH says ETE. */
static const struct attribute_group *id_files =
	DIRECTORY("trcidr", FILE("trcidr0", "0x28000ea1"), FILE("trcidr1", "0x4100f400"),
		  FILE("trcidr2", "0x488"), FILE("trcidr8", "0x0"));
static const struct attribute_group *management_files[] = {
	DIRECTORY("mgmt", FILE("trcauthstatus", "0xcc"), FILE("trcdevarch", "0x47704a13")),
	DIRECTORY("mgmt", FILE("trcauthstatus", "0xcc"), FILE("trcdevarch", "0x47705a13")),
};
static struct device *units[CPUS];

static ssize_t replay_write(struct file *file, struct kobject *object, struct bin_attribute *attr, char *data,
			    loff_t offset, size_t size)
{
	memcpy((char *)replay + offset, data, size);
	replay_frames = (offset + size) / sizeof(struct frame);
	replay_first_tick = 0;
	return size;
}
static BIN_ATTR_WO(replay, REPLAY_BYTES);

static void free_unit(struct device *unit)
{
	kfree(unit);
}

static int add_unit(int cpu)
{
	static const struct attribute_group *files[3];
	struct device *unit = kzalloc(sizeof(*unit), GFP_KERNEL);
	int error;

	if (!unit)
		return -ENOMEM;
	files[0] = id_files;
	files[1] = management_files[per_cpu];
	unit->parent = pmu.dev;
	unit->groups = files;
	unit->release = free_unit;
	dev_set_name(unit, "cpu%d", cpu);
	error = device_register(unit);
	if (error)
		put_device(unit);
	else
		units[cpu] = unit;
	return error;
}

static void remove_all(void)
{
	int cpu;

	for (cpu = 0; cpu < CPUS; cpu++) {
		if (units[cpu])
			device_unregister(units[cpu]);
		vfree(sinks[cpu].frames);
	}
	perf_pmu_unregister(&pmu);
	vfree(replay);
}

static int __init etr_init(void)
{
	int cpu, error;

	if (nr_cpu_ids > CPUS)
		return -E2BIG;
	pmu = (struct pmu){
		.module = THIS_MODULE,
		.task_ctx_nr = perf_sw_context,
		.capabilities = PERF_PMU_CAP_EXCLUSIVE | PERF_PMU_CAP_ITRACE,
		.attr_groups = pmu_files,
		.event_init = etr_event_init,
		.add = etr_add,
		.del = etr_stop,
		.start = etr_start,
		.stop = etr_stop,
		.read = etr_read,
		.setup_aux = etr_setup_aux,
		.free_aux = etr_free_aux,
		.nr_addr_filters = 8,
		.addr_filters_validate = etr_validate_filters,
		.addr_filters_sync = etr_sync_filters,
	};
	error = perf_pmu_register(&pmu, name, -1);
	if (error)
		return error;
	replay = vmalloc(REPLAY_BYTES);
	error = replay ? sysfs_create_bin_file(&pmu.dev->kobj, &bin_attr_replay) : -ENOMEM;
	error = error ?: sysfs_create_group(&pmu.dev->kobj, sink_files[per_cpu]);
	for (cpu = 0; cpu < CPUS; cpu++) {
		hrtimer_init(&sources[cpu].interrupt, CLOCK_MONOTONIC, HRTIMER_MODE_REL_PINNED_HARD);
		sources[cpu].interrupt.function = on_interrupt;
		sinks[cpu].frames = vmalloc(SINK_BYTES);
		error = error ?: sinks[cpu].frames ? add_unit(cpu) : -ENOMEM;
	}
	if (error)
		remove_all();
	return error;
}

module_init(etr_init);
module_exit(remove_all);
MODULE_DESCRIPTION("A trace PMU that behaves as a shared CoreSight ETR, for tests");
MODULE_LICENSE("Dual MIT/GPL");
