// SPDX-License-Identifier: GPL-2.0 OR MIT
/*
 * Uncore PMUs with known answers, one for each way of addressing a unit. Load this only in a test guest.
 *
 *   lab_l2        one PMU; each pair of CPUs has a unit, reached through the CPU named in cpumask
 *   lab_box_0..2  one PMU for each unit
 *   lab_mesh      one PMU; the bank field picks one of four units
 *
 * A unit has four counters, and unit U of its family counts U + 1 times as fast as unit 0. On unit 0,
 * event N below 0x100 counts N each microsecond, event 0x100 + N is wave N, and event 0x200 is a level
 * of 1000. Counts are a function of CLOCK_MONOTONIC alone, which ../uncore.py computes too.
 */
#include <linux/cpuhotplug.h>
#include <linux/module.h>
#include <linux/perf_event.h>

#define COUNTERS 4
#define MAX_UNITS 4
#define CLUSTER_CPUS 2
#define FIRST_WAVE 0x100
#define WAVES 240
#define LEVEL 0x200
#define SHAPES 5
#define CELLS 4096

enum style { BY_CPU, BY_PMU, BY_BANK };

struct lab_pmu {
	struct pmu pmu;
	const char *name;
	enum style style;
	int unit; /* BY_PMU only */
	int first_cpu;
	struct cpumask owners;
	unsigned long used[MAX_UNITS];
};

static struct lab_pmu pmus[] = {
	{ .name = "lab_l2", .style = BY_CPU },
	{ .name = "lab_box_0", .style = BY_PMU, .unit = 0, .first_cpu = 0 },
	{ .name = "lab_box_1", .style = BY_PMU, .unit = 1, .first_cpu = 0 },
	{ .name = "lab_box_2", .style = BY_PMU, .unit = 2, .first_cpu = 2 },
	{ .name = "lab_mesh", .style = BY_BANK, .first_cpu = 0 },
};

#define for_each_lab_pmu(lab) for (lab = pmus; lab < pmus + ARRAY_SIZE(pmus); lab++)
#define to_lab(p) container_of(p, struct lab_pmu, pmu)

/* Counts */

static u32 area[SHAPES][CELLS + 1]; /* the sum of the heights of the cells before each one */

static u32 scramble(u32 x)
{
	x = (x + 1) * 0x9e3779b1;
	x = (x ^ x >> 15) * 0x85ebca6b;
	return x >> 28;
}

static u32 height(int shape, int cell)
{
	switch (shape) {
	case 0: /* square */
		return cell % 8 < 3 ? 10 : 2;
	case 1: /* triangle */
		return 1 + abs(cell % 32 - 16);
	case 2: /* noise */
		return 1 + scramble(cell);
	case 3: /* bursts */
		return scramble(cell) ? 1 : 40;
	default: /* long phases */
		return 1 + scramble(cell / 64);
	}
}

static u64 wave_integral(int wave, u64 ns)
{
	int shape = wave % SHAPES;
	u64 cell_ns = 300000 + 13007 * wave;
	u64 cell = ns / cell_ns + 577 * wave;
	u64 whole = cell / CELLS * area[shape][CELLS] + area[shape][cell % CELLS];

	return whole * cell_ns + ns % cell_ns * height(shape, cell % CELLS);
}

static int code_of(struct perf_event *event)
{
	return event->attr.config & 0x3ff;
}

static int unit_of(struct perf_event *event)
{
	return event->hw.config;
}

static u64 raw_count(struct perf_event *event)
{
	int code = code_of(event), wave = code - FIRST_WAVE;
	u64 ns = ktime_get_ns();

	return (wave < 0 ? ns * code : wave_integral(wave, ns) * (wave + 1)) * (unit_of(event) + 1) / 1000;
}

/* Counters */

static bool can_serve(struct lab_pmu *lab, int cpu, int other)
{
	return lab->style != BY_CPU || cpu / CLUSTER_CPUS == other / CLUSTER_CPUS;
}

static int owner_for(struct lab_pmu *lab, int cpu)
{
	int owner;

	for_each_cpu(owner, &lab->owners)
		if (can_serve(lab, owner, cpu))
			return owner;
	return -1;
}

static bool shares_unit(struct perf_event *event, struct perf_event *other)
{
	return other->pmu == event->pmu && unit_of(other) == unit_of(event);
}

static int check_group(struct perf_event *event)
{
	struct perf_event *leader = event->group_leader, *sibling;
	int members;

	if (leader == event)
		return 0;
	if (leader->pmu != event->pmu && !is_software_event(leader))
		return -EINVAL;
	members = 1 + shares_unit(event, leader);
	for_each_sibling_event(sibling, leader) {
		if (sibling->pmu != event->pmu && !is_software_event(sibling))
			return -EINVAL;
		members += shares_unit(event, sibling);
	}
	return members > COUNTERS ? -EINVAL : 0;
}

static int lab_event_init(struct perf_event *event)
{
	struct lab_pmu *lab = to_lab(event->pmu);
	int code = code_of(event), owner;

	if (event->attr.type != event->pmu->type)
		return -ENOENT;
	if (event->cpu < 0 || event->attach_state & PERF_ATTACH_TASK || is_sampling_event(event))
		return -EINVAL;
	if (code >= FIRST_WAVE + WAVES && code != LEVEL)
		return -EINVAL;
	owner = owner_for(lab, event->cpu);
	if (owner < 0)
		return -ENODEV;
	event->cpu = owner;
	if (lab->style == BY_CPU)
		event->hw.config = owner / CLUSTER_CPUS % MAX_UNITS;
	else if (lab->style == BY_PMU)
		event->hw.config = lab->unit;
	else
		event->hw.config = (event->attr.config >> 16) % MAX_UNITS;
	return check_group(event);
}

static void lab_read(struct perf_event *event)
{
	u64 now;

	if (event->hw.state)
		return;
	if (code_of(event) == LEVEL) {
		local64_set(&event->count, 1000 * (unit_of(event) + 1));
		return;
	}
	now = raw_count(event);
	local64_add(now - local64_xchg(&event->hw.prev_count, now), &event->count);
}

static void lab_start(struct perf_event *event, int flags)
{
	local64_set(&event->hw.prev_count, raw_count(event));
	event->hw.state = 0;
}

static void lab_stop(struct perf_event *event, int flags)
{
	lab_read(event);
	event->hw.state = PERF_HES_STOPPED | PERF_HES_UPTODATE;
}

static int lab_add(struct perf_event *event, int flags)
{
	unsigned long *used = &to_lab(event->pmu)->used[unit_of(event)];
	int counter = find_first_zero_bit(used, COUNTERS);

	if (counter == COUNTERS)
		return -EAGAIN;
	__set_bit(counter, used);
	event->hw.idx = counter;
	event->hw.state = PERF_HES_STOPPED | PERF_HES_UPTODATE;
	if (flags & PERF_EF_START)
		lab_start(event, flags);
	return 0;
}

static void lab_del(struct perf_event *event, int flags)
{
	lab_stop(event, flags);
	__clear_bit(event->hw.idx, &to_lab(event->pmu)->used[unit_of(event)]);
}

/* Hotplug: a unit and its events move to another CPU that can reach it, and do not move back. */

static enum cpuhp_state hotplug_state;

static int lab_cpu_online(unsigned int cpu)
{
	struct lab_pmu *lab;

	for_each_lab_pmu(lab)
		if (owner_for(lab, cpu) < 0)
			cpumask_set_cpu(cpu, &lab->owners);
	return 0;
}

static int lab_cpu_offline(unsigned int cpu)
{
	struct lab_pmu *lab;
	int heir;

	for_each_lab_pmu(lab) {
		if (!cpumask_test_and_clear_cpu(cpu, &lab->owners))
			continue;
		for_each_online_cpu(heir) {
			if (heir == cpu || !can_serve(lab, heir, cpu))
				continue;
			cpumask_set_cpu(heir, &lab->owners);
			perf_pmu_migrate_context(&lab->pmu, cpu, heir);
			break;
		}
	}
	return 0;
}

/* sysfs */

static ssize_t cpumask_show(struct device *dev, struct device_attribute *attr, char *buf)
{
	struct pmu *pmu = dev_get_drvdata(dev);

	return cpumap_print_to_pagebuf(true, buf, &to_lab(pmu)->owners);
}
static DEVICE_ATTR_RO(cpumask);
static struct attribute *cpumask_attrs[] = { &dev_attr_cpumask.attr, NULL };
static const struct attribute_group cpumask_group = { .attrs = cpumask_attrs };

PMU_FORMAT_ATTR(event, "config:0-9");
PMU_FORMAT_ATTR(bank, "config:16-17");
static struct attribute *format_attrs[] = { &format_attr_event.attr, NULL };
static struct attribute *bank_format_attrs[] = { &format_attr_event.attr, &format_attr_bank.attr, NULL };
static const struct attribute_group format_group = { .name = "format", .attrs = format_attrs };
static const struct attribute_group bank_format_group = { .name = "format", .attrs = bank_format_attrs };

static const char *const named_aliases[][2] = {
	{ "one_per_us", "event=0x01" },
	{ "ten_per_us", "event=0x0a" },
	{ "traffic", "event=0x10" },
	{ "traffic.scale", "6.103515625e-5" },
	{ "traffic.unit", "MiB" },
	{ "occupancy", "event=0x200" },
	{ "occupancy.snapshot", "1" },
};
#define ALIASES (WAVES + ARRAY_SIZE(named_aliases))

static char wave_aliases[WAVES][2][16];
static struct perf_pmu_events_attr aliases[ALIASES];
static struct attribute *alias_attrs[ALIASES + 1];
static const struct attribute_group alias_group = { .name = "events", .attrs = alias_attrs };

static const struct attribute_group *groups[] = { &cpumask_group, &format_group, &alias_group, NULL };
static const struct attribute_group *bank_groups[] = { &cpumask_group, &bank_format_group, &alias_group, NULL };

static void __init set_alias(int index, const char *name, const char *text)
{
	struct perf_pmu_events_attr *alias = &aliases[index];

	sysfs_attr_init(&alias->attr.attr);
	alias->attr.attr.name = name;
	alias->attr.attr.mode = 0444;
	alias->attr.show = perf_event_sysfs_show;
	alias->event_str = text;
	alias_attrs[index] = &alias->attr.attr;
}

static void __init fill_tables(void)
{
	int shape, i;

	for (shape = 0; shape < SHAPES; shape++)
		for (i = 0; i < CELLS; i++)
			area[shape][i + 1] = area[shape][i] + height(shape, i);
	for (i = 0; i < WAVES; i++) {
		sprintf(wave_aliases[i][0], "wave_%03d", i);
		sprintf(wave_aliases[i][1], "event=%#x", FIRST_WAVE + i);
		set_alias(i, wave_aliases[i][0], wave_aliases[i][1]);
	}
	for (i = 0; i < ARRAY_SIZE(named_aliases); i++)
		set_alias(WAVES + i, named_aliases[i][0], named_aliases[i][1]);
}

static int __init register_pmu(struct lab_pmu *lab)
{
	int cpu;

	cpumask_set_cpu(lab->first_cpu, &lab->owners);
	for_each_online_cpu(cpu)
		if (owner_for(lab, cpu) < 0)
			cpumask_set_cpu(cpu, &lab->owners);
	lab->pmu = (struct pmu){
		.module = THIS_MODULE,
		.task_ctx_nr = perf_invalid_context,
		.attr_groups = lab->style == BY_BANK ? bank_groups : groups,
		.capabilities = PERF_PMU_CAP_NO_EXCLUDE,
		.event_init = lab_event_init,
		.add = lab_add,
		.del = lab_del,
		.start = lab_start,
		.stop = lab_stop,
		.read = lab_read,
	};
	return perf_pmu_register(&lab->pmu, lab->name, -1);
}

static void unregister_first(int count)
{
	while (count--)
		perf_pmu_unregister(&pmus[count].pmu);
}

static int __init lab_init(void)
{
	int count, result;

	fill_tables();
	for (count = 0; count < ARRAY_SIZE(pmus); count++) {
		result = register_pmu(&pmus[count]);
		if (result)
			goto undo;
	}
	result = cpuhp_setup_state_nocalls(CPUHP_AP_ONLINE_DYN, "perf/lab:online", lab_cpu_online,
					   lab_cpu_offline);
	if (result < 0)
		goto undo;
	hotplug_state = result;
	return 0;
undo:
	unregister_first(count);
	return result;
}

static void __exit lab_exit(void)
{
	cpuhp_remove_state_nocalls(hotplug_state);
	unregister_first(ARRAY_SIZE(pmus));
}

module_init(lab_init);
module_exit(lab_exit);
MODULE_DESCRIPTION("Uncore PMUs with known answers, for tests");
MODULE_LICENSE("Dual MIT/GPL");
