import contextlib
import shutil
import uuid

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support import pmuscope, pmuscope_json, shared_data

from pmuscope.errors import EventError
from pmuscope.events.formula import Formula
from pmuscope.gpu.intel.equations import Equation, Translator
from pmuscope.gpu.intel.metric_sets import catalog_sets, chipsets
from pmuscope.gpu.intel.platforms import PLATFORMS, Gpu, platform_of

BY_NAME = {platform.chipset: platform for platform in PLATFORMS}


def translator(**equations):
    wholes = {name: Equation(text, True) for name, text in equations.items()}
    return Translator(wholes, {"Mask": 1 << 63 | 1}, {"A0": "oa/A0/", "A1": "oa/A1/"})


@pytest.mark.parametrize(
    ("text", "value"),
    [
        ("A 0 READ A 1 READ UDIV", 3),
        ("A 0 READ A 1 READ FDIV", 3.5),
        ("A 0 READ A 1 READ FDIV 3 UMUL", 10),
        ("A 0 READ A 1 READ FDIV 1.5 UDIV", 3),
        ("A 0 READ 0 FDIV", 0),
        ("A 1 READ A 0 READ USUB", 0),
        ("A 1 READ A 0 READ FSUB", -5),
        ("$Mask 1 AND $Mask 63 >> UADD", 2),
        ("A 0 READ 7 UGTE A 0 READ 7 UGT UADD", 1),
        ("$Half 2 FMUL", 6),
        ("true $GtSlice9 &&", 0),
    ],
)
def test_equations(text, value):
    term = translator(Half="A 0 READ 2 FDIV").translate(text)
    assert Formula(term.expression.text).evaluate({"oa/A0/": 7, "oa/A1/": 2}) == value


def test_references_that_loop_or_explode_are_refused():
    with pytest.raises(EventError, match="refers to itself"):
        translator(A="$B", B="$A").metric("A")
    doubling = {f"M{n}": f"$M{n + 1} $M{n + 1} UMUL" for n in range(60)}
    with pytest.raises(EventError, match="longer than the limit"):
        translator(**doubling, M60="A 0 READ").metric("M0")


WORDS = (
    "A 0 1 READ 0xff 99999999999999999999 0.5 $Mask $X $Y UADD USUB UMUL UDIV FDIV FSUB AND << >> && ULT ?"
)


@settings(max_examples=300, deadline=None, derandomize=True)
@given(st.lists(st.sampled_from([*WORDS.split(), "A 0 READ", "B 9 READ"]), max_size=7))
def test_any_equation_gives_a_formula_or_a_message(words):
    with contextlib.suppress(EventError):
        text = translator(X="A 1 READ").translate(" ".join(words)).expression.text
        Formula(text)


def test_every_set_translates_and_has_registers(catalog):
    for chipset in chipsets():
        platform = BY_NAME[chipset]
        gpu = Gpu("", platform, platform.usual_hz, {(0, core): 8 for core in range(4)}, 2)
        for one in catalog_sets(chipset, "i915"):
            metrics = one.metrics(gpu, one.report_format(platform))
            assert "GpuTime" in [metric.name for metric in metrics]
            names = {name for metric in metrics for name in Formula(metric.formula).names}
            assert platform.version >= 20 or all(name.startswith("oa/") for name in names), one.name
            assert any(one.registers(gpu).values()), one.name


def test_units_that_the_drivers_show_as_one_slice_are_regrouped():
    variables = Gpu("", BY_NAME["bmg"], 1, {(0, core): 8 for core in (0, 1, 9)}).variables()
    assert {"GtSlice2XeCore1", "GtXeCore9"} <= set(variables) and "GtSlice1" not in variables


def test_pci_ids():
    ids = {0x0D26: "hsw", 0x5A85: "bxt", 0x5A54: "cnl", 0x3EA5: "cflgt3", 0x9A78: "tglgt2", 0xA7A0: "adl"}
    ids |= {0x56A0: "acmgt3", 0x7D55: "mtlgt3", 0x7D67: "mtlgt2", 0xE20B: "bmg"}
    assert {number: platform_of(number).chipset for number in ids} == ids
    assert platform_of(0x0166) is None


@pytest.mark.parametrize("folder", ["lib/i915/perf-configs", "src/intel/perf", "."])
def test_catalog_add_takes_igt_mesa_or_a_folder(folder, tmp_path, no_catalog):
    (tree := tmp_path / "tree [1]").joinpath(folder).mkdir(parents=True)
    shutil.copy(shared_data("gpu/oa-metrics/i915/oa-hsw.xml"), tree / folder)
    assert "Added 6 Intel GPU metric sets, for hsw." in pmuscope("catalog", "add", tree).stdout
    assert "oa_hsw/RenderBasic/" in pmuscope("list", "oa_hsw").stdout


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("<metrics><set", "not well-formed"),
        ('<!DOCTYPE m [<!ENTITY a "b">]><metrics/>', "declares XML entities"),
        (
            f'<metrics><set symbol_name="A" chipset="../x" hw_config_guid="{uuid.UUID(int=0)}"/></metrics>',
            "needs <set>s",
        ),
    ],
)
def test_a_faulty_file_adds_nothing(text, message, tmp_path, no_catalog):
    shutil.copy(shared_data("gpu/oa-metrics/i915/oa-hsw.xml"), tmp_path)
    (tmp_path / "oa-zzz.xml").write_text(text)
    assert message in pmuscope("catalog", "add", tmp_path, status=2).stderr
    assert chipsets() == []


def test_list_and_plan_for_a_named_chip(catalog):
    listed = pmuscope_json("list", "oa_tglgt2/RenderBasic.Eu")["events"]
    assert {"oa_tglgt2/RenderBasic.EuActive/": "%"}.items() <= {
        one["name"]: one["unit"] for one in listed
    }.items()
    plan = pmuscope_json("plan", "-e", "oa_sklgt2/euactive,GpuBusy/", "--slice", "2ms")
    assert [event["name"] for event in plan["sets"][0]["events"]] == ["EuActive", "GpuBusy"]
    assert plan["slice_ns"] == 2**14 * 10**9 // 12_000_000


@pytest.mark.parametrize(
    ("event", "message"),
    [
        ("oa_sklgt2/EuActiv/", "Did you mean EuActive"),
        ("oa_sklgt2/RenderBasic,ComputeBasic/", "separate runs"),
        ("oa_icl/RenderBasic/", "pmuscope catalog add"),
        ("oa_nope/RenderBasic/", "The chips are hsw, bdw"),
        ("oa99/RenderBasic/", "name its chip"),
    ],
)
def test_mistakes_are_named(event, message, catalog):
    assert message in pmuscope("plan", "-e", event, status=2).stderr
