"""A perf.data file as a source of slices, whichever kind of counts it holds."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace

from pmuscope.capture.engine import round_up_slice
from pmuscope.durations import MS
from pmuscope.files import Path
from pmuscope.formats import pmcu
from pmuscope.formats.perfdata import constants as perf
from pmuscope.formats.perfdata.auxtrace import AuxData, read_aux
from pmuscope.formats.perfdata.header import Header
from pmuscope.formats.perfdata.names import event_info, is_placeholder, topology_keys
from pmuscope.formats.perfdata.reader import PerfData
from pmuscope.formats.perfdata.records import Records
from pmuscope.formats.perfdata.sampled import SampledSlices
from pmuscope.formats.perfdata.stat import StatRounds
from pmuscope.formats.perfdata.survey import Survey
from pmuscope.linux import abi
from pmuscope.recording.layout import EventInfo, Health, Layout, Source
from pmuscope.recording.slices import Slices


@dataclass
class _FileSource:
    layout: Layout
    health: Health
    one_pass: Callable[[], Iterator[Slices]]

    def blocks(self) -> Iterator[Slices]:
        return (block for block in self.one_pass() if len(block))


def open_perf_data(path: Path) -> Source:
    """Read the file once for what it holds. The source then reads it again for each pass."""
    file = PerfData(path)
    survey, rounds = Survey(file), StatRounds(file)

    def look_at(records: Records) -> None:
        survey.add(records)
        rounds.add(records)

    aux = read_aux(file, look_at)
    survey.finish()
    layout, health = Layout(about=_about(file.header)), _health(file)
    if streams := pmcu.streams_in(file, aux):
        return pmcu.PmcuSource(streams, layout, health)
    layout.topology = topology_keys(file.header)
    if file.record_counts[perf.RECORD_STAT] or perf.Feature.STAT in file.header.feature_bits:
        return _counted(file.header, rounds, layout, health)
    return _sampled(file, survey, aux, layout, health)


def _about(header: Header) -> dict[str, str]:
    about = {
        "source": "perf.data",
        "host": header.hostname,
        "kernel": header.os_release,
        "cpuid": header.cpuid,
    }
    about["target"] = " ".join(header.command_line)
    return {key: text for key, text in about.items() if text}


def _health(file: PerfData) -> Health:
    health = Health(complete=not file.problems, notes=list(file.problems))
    known = (perf.RECORD_NAMES, perf.SIMPLEPERF_RECORDS)
    unknown = {kind: n for kind, n in file.record_counts.items() if not any(kind in some for some in known)}
    if unknown:
        kinds = ", ".join(map(str, sorted(unknown)[:8])) + ", …" * (len(unknown) > 8)
        health.note(f"Records of unknown type ({kinds}) were skipped: {sum(unknown.values()):,}.")
    return health


def _counted(header: Header, rounds: StatRounds, layout: Layout, health: Health) -> Source:
    sets = {}
    for index, event in enumerate(header.events):
        info = event_info(event, header)
        if index in rounds.counted_events and rounds.rounds:
            sets[index] = layout.add_set([layout.add_event(info)])
        else:
            layout.add_event(replace(info, why_missing="the file has no count for it"))
    health.duration_ns = rounds.duration_ns
    if rounds.interval_ms:
        health.slice_ns = health.revisit_ns = rounds.interval_ms * MS
        health.slices_due = max(rounds.duration_ns // health.slice_ns, rounds.rounds)
        health.slices_delivered = rounds.rounds
    return _FileSource(layout, health, lambda: rounds.blocks(layout, sets))


def _sampled(file: PerfData, survey: Survey, aux: AuxData, layout: Layout, health: Health) -> Source:
    header = file.header
    events = {
        index: layout.add_event(_sampled_info(header, index, survey))
        for index, event in enumerate(header.events)
        if not is_placeholder(event) or len(header.events) == 1
    }
    layout.start_ns = survey.first_ns
    if header.wall_minus_clock_ns is not None and 0 <= survey.first_ns + header.wall_minus_clock_ns < 1 << 63:
        layout.wall_start_ns = survey.first_ns + header.wall_minus_clock_ns
    health.duration_ns = survey.last_ns + 1 - survey.first_ns if survey.samples else 0
    health.slices_delivered, health.slices_due = survey.samples, survey.samples + survey.records_lost
    if survey.sampled_events and survey.last_ns:  # views take this for the finest timeline worth showing
        health.slice_ns = round_up_slice(health.duration_ns / survey.samples)
    health.records_lost, health.throttles = survey.records_lost, survey.throttles
    if survey.sampled_events and (survey.records_lost or survey.throttles):
        health.note(
            "Records were lost or sampling was throttled, so sums of periods fall short of the true counts."
        )
    if survey.read_events:
        health.note(
            "Group reads end at each counter's last sample, so what it counted after that is left out."
        )
    if survey.samples and not survey.last_ns:
        health.note("The samples have no times, so there is no timeline. Record with `perf record -T`.")
    if aux.info:
        health.note("The file holds hardware trace. `pmuscope trace blocks` lists it.")
    return _FileSource(layout, health, SampledSlices(file, survey, layout, events).blocks)


def _sampled_info(header: Header, index: int, survey: Survey) -> EventInfo:
    event = header.events[index]
    info = event_info(event, header)
    if index in survey.read_events:
        return info
    if index not in survey.sampled_events:
        return replace(info, why_missing="it has no samples")
    if event.attr.freq and not event.attr.sample_type & abi.SAMPLE_PERIOD:
        return replace(info, why_missing="its samples have no periods; record with `perf record -P`")
    return replace(info, note="sum of sample periods")
