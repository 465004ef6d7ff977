"""A problem's one-line form reads back as the same problem."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from support.conv_cases import CASES, problem_of
from support.random_layers import random_problem
from tridnn import ConvProblem, TridnnError

LAYER = "conv forward bf16 x=2x8x6x6 w=8x8x3x3"


def test_every_problem_reads_back():
    for problem in [*(problem_of(*case) for case in CASES), *map(random_problem, range(1000))]:
        again = ConvProblem.parse(str(problem))
        assert again == problem and hash(again) == hash(problem) and str(again) == str(problem)


def test_the_form_names_only_what_is_not_the_default():
    x, w = (torch.empty(shape, dtype=torch.bfloat16, device="meta") for shape in ((8, 64, 56, 56), (32, 64, 4, 3)))
    problem = ConvProblem.from_tensors(x.to(memory_format=torch.channels_last), w, "backward_data", padding="same")
    assert str(problem) == "conv backward_data bf16 x=8x64x56x56:last w=32x64x4x3 padding=1:2,1"


def test_settings_come_in_any_order_and_with_any_spacing():
    spaced = "  conv\tforward bf16 padding=same  w=8x8x3x3 stride=1,1 x=2x8x6x6\r\n"
    assert ConvProblem.parse(spaced) == ConvProblem.parse(f"{LAYER} padding=1")


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("", "'' is no primitive"),
        ("conv forward", "a direction and one of fp16"),
        ("conv sideways bf16 x=2x8x6 w=8x8x3", "direction must be one of"),
        ("conv forward bf16 x=2x8x6", "needs x and w"),
        ("conv forward bf16 x=2x8x-6 w=8x8x3", "'2x8x-6' is no tensor"),
        ("conv forward bf16 x=2x8x6:1,1 w=8x8x3", "describes no tensor"),
        ("conv forward bf16 x=2x8x6:fp16 w=8x8x3", "must have one dtype"),
        (f"conv forward bf16 x=2x8x{'9' * 5000} w=8x8x3", "too many digits"),
        (f"conv forward bf16 x={2**30}x8x{2**30} w=8x8x3", "larger than any memory"),
        (f"conv forward bf16 x=3x8x6:{2**62},6,1 w=8x8x3", "larger than any memory"),
        (f"{LAYER} strides=2", "no setting 'strides'"),
        (f"{LAYER} stride=two", "stride must be integers"),
        (f"{LAYER} stride=1 stride=2", "stride is given twice"),
        (f"{LAYER} groups=1,1", "groups must be a positive integer"),
        (f"{LAYER} stride=2 output_padding=1", "only a transposed convolution has output_padding"),
        (f"{LAYER} y=2x8x4x5", r"must have shape \(2, 8, 4, 4\)"),
        (f"{LAYER} y=2x8x4x4:0,16,4,1", "make elements overlap"),
        (f"{LAYER} padding=6 padding_mode=reflect", "reflect padding of 6 is too much"),
    ],
    ids=lambda text: text[-40:],
)
def test_a_bad_line_names_its_fault(text, cause):
    with pytest.raises(TridnnError, match=cause):
        ConvProblem.parse(text)


@settings(max_examples=300)
@given(st.sampled_from(CASES), st.data())
def test_a_damaged_line_is_read_or_refused_and_never_crashes(case, data):
    text = str(problem_of(*case))
    at = data.draw(st.integers(0, len(text)))
    damaged = (
        text[:at] + data.draw(st.text("0123456789x:,= -_e.", max_size=2)) + text[at + data.draw(st.integers(0, 6)) :]
    )
    try:
        problem = ConvProblem.parse(damaged)
    except TridnnError:
        return
    assert ConvProblem.parse(str(problem)) == problem
