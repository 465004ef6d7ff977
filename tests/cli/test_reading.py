import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from tridnn.cli import networks
from tridnn.cli.workload import MAX_LINE, Workload
from tridnn.core.problem import Problem
from tridnn.graph import Graph

LAYER = "-n 2 -c 4 -H 9 -W 8 -k 6"
PLAIN = "x=2x4x9x8 w=6x4x3x3"


def read(*arguments):
    workload = Workload()
    workload.read_arguments([*map(str, arguments)])
    return workload


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ("MIOpenDriver conv -F 1.", "fp32 x=100x3x32x32 w=32x3x3x3"),
        (f"convfp16 {LAYER} -F 2 -F 1 -t 1 --iter 5 --gpubuffer_check 2", f"fp16 {PLAIN}"),
        (f"A=1 B=x ./bin/MIOpenDriver convbfp16 {LAYER} -F 1 -M 0", f"bf16 {PLAIN}"),
        (f"MIOpen(HIP): Command [LogCmdConvolution] ./bin/MIOpenDriver conv {LAYER} -F 1 -M 0", f"tf32 {PLAIN}"),
        (f"MIOpenDriver: conv {LAYER} --forw 1 --conv_stride_d 0 -M 1", f"fp32 {PLAIN}"),
        (
            f"conv {LAYER} -F 1 -y 2 -x 3 -p 1 -q 2 -u 3 -v 1 -l 1 -j 2 -g 2",
            "fp32 x=2x4x9x8 w=6x2x2x3 stride=3,1 padding=1,2 dilation=1,2 groups=2",
        ),
        (
            f"conv {LAYER} -F 1 -m trans -g 2 -u 2 -v 2 -Y 1",
            "fp32 x=2x4x9x8 w=4x3x3x3 stride=2 output_padding=1,0 groups=2 transposed",
        ),
        (
            f"conv {LAYER} -F 1 -_ 3 -! 5 -@ 2 -$ 1 -# 2 -^ 3 -I NDHWC -O NDHWC",
            "fp32 x=2x4x5x9x8:last w=6x4x2x3x3 stride=2,1,1 padding=1,0,0 dilation=3,1,1",
        ),
        (f"conv {LAYER} -F 1 -f NHWC -O NHWC", "fp32 x=2x4x9x8 w=6x4x3x3:last y=2x6x7x6:last"),
        (f"conv {LAYER} -F 1 -z same -u 2 -v 2 -p 7", f"fp32 {PLAIN} stride=2 padding=1,0"),
        (f"conv {LAYER} -F 1 -z valid -p 7", f"fp32 {PLAIN}"),
        (f'"C:/bin/MIOpenDriver.exe" conv {LAYER} -F 1 2>&1 | tee out', f"fp32 {PLAIN}"),
        (f"[rank0]: conv {LAYER} -F 1 -# 2 # the stem", f"fp32 {PLAIN}"),
        (f"conv {LAYER} -F 1 -b 1", f"fp32 {PLAIN} bias=6"),
        ("MIOpenDriver CBAInfer", "fp32 x=32x3x32x32 w=32x3x3x3 scale=32 bias=32 activation=relu"),
        (f"CBAInferfp16 {LAYER} -J 4 -m 1", f"fp16 {PLAIN} bias=6 activation=sigmoid"),
        (f"CBAInfer {LAYER} -F 3", f"fp32 {PLAIN} scale=6 bias=6"),
        (f"CBAInfer {LAYER} --fusion_mode 5 -m 7 -A 6", f"fp32 {PLAIN} activation=relu,upper:6"),
        (f"CBAInfer {LAYER} -J 6", f"fp32 {PLAIN} bias=6"),
    ],
)
def test_what_a_driver_line_means(line, expected):
    assert read(line).counts == read(*line.split()).counts == {Problem.parse(f"conv forward {expected}"): 1}


IMAGE = "-n 2 -c 4 -H 9 -W 8"
LOG = "MIOpen(HIP): Command [LogCmdFusion] ./bin/MIOpenDriver"
AFFINE, RUNNING = "weight=4:fp32 bias=4:fp32", "running_mean=4:fp32 running_var=4:fp32"
INFERENCE = "norm forward fp16 running"


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        (f"conv {LAYER} -F 1 -l 2 -j 2 -z same", f"conv forward fp32 {PLAIN} dilation=2"),
        (f"conv {LAYER} -F 1 -j 2 -p 1 -z valid", f"conv forward fp32 {PLAIN} dilation=1,2 padding=1,0"),
        (f"convfp32 {LAYER} -F 1 -M -1 -g 0", f"conv forward fp32 {PLAIN}"),
        (f"conv {LAYER} -F 1 --tuning_policy 3 -Z 0 -L 1 -N 1 -U -1 -J 1 -d x.bin", f"conv forward fp32 {PLAIN}"),
        (f"{LOG} conv {LAYER} -F 1 -m trans -g 2", "conv forward fp32 x=2x4x9x8 w=4x6x3x3 groups=2 transposed"),
        (f"{LOG} CAInferbfp16 -J 5 {LAYER} -g 1", f"conv forward bf16 {PLAIN} activation=relu"),
        (f"CBAInfer {LAYER} -J 3 -M 1", f"conv forward fp32 {PLAIN} scale=6 bias=6"),
        (f"CBAInfer {LAYER} -J 5 -m 2 -A 2 -B 3", f"conv forward fp32 {PLAIN} activation=tanh,alpha:2,beta:3"),
        (f"{LOG} CBAInferfp16 -F 2 {IMAGE} -m 1", f"{INFERENCE} x=2x4x9x8 {AFFINE} {RUNNING} activation=relu"),
        (f"CBAInferfp16 -J 2 {IMAGE} -D 3 -m 1 -I 0", f"{INFERENCE} x=2x4x3x9x8 {AFFINE} {RUNNING} activation=relu"),
        ("CBAInferfp16 -F 2 -n 2 -c 1 -H 2 -W 2 -m 0", f"{INFERENCE} x=2x4 {AFFINE} {RUNNING} activation=relu"),
        (
            f"CBAInferfp16 -J 2 {IMAGE} -M 1 -m 1 -I NHWC",
            f"{INFERENCE} x=2x4x9x8:last {AFFINE} {RUNNING} activation=sigmoid",
        ),
        (f"bnormfp16 {IMAGE} -m 1 -I 1 --forw 2", f"{INFERENCE} x=2x4x9x8 {AFFINE} mean=4:fp32 invstd=4:fp32"),
        (f"bnormfp16fp32 {IMAGE} -m 1 --forw 1 -r 1", f"norm forward fp16 batch x=2x4x9x8 weight=4 bias=4 {RUNNING}"),
        (
            f"bnormbfp16fp32 {IMAGE} -m 1 --forw 0 -b 1",
            "norm backward bf16 batch x=2x4x9x8 weight=4 dy=2x4x9x8:fp32 result=2x4x9x8:fp32",
        ),
        (f"bnorm {IMAGE} -f 3 -x 0 -y 0 -z 0 -m 1", f"norm forward fp32 batch x=2x4x9x8 {AFFINE} activation=relu"),
        (
            f"bnorm {IMAGE} -f 7 -x 6 -m 1 --forw 0 -b 1",
            f"norm backward fp32 batch x=2x4x9x8 {AFFINE} activation=relu,upper:6.0",
        ),
        (f"bnorm {IMAGE} -m 1 --forw 1 -b 1", f"norm forward fp32 batch x=2x4x9x8 {AFFINE}"),
        (f"bnorm {IMAGE} -m 1 --forw 0 -b 0", f"norm forward fp32 batch x=2x4x9x8 {AFFINE}"),
        (f"activ {IMAGE} -F 1 -m 10 -A -1 -B 6", "pointwise forward fp32 relu,lower:-1,upper:6 x=2x4x9x8"),
        (
            f"activ {IMAGE} -F 2 -m 10 -A 0 -B 6",
            "pointwise backward fp32 relu,upper:6,inclusive:1 dy=2x4x9x8 x=2x4x9x8",
        ),
        (f"activ {IMAGE} -F 1 -m 2 -A 2 -B 3", "pointwise forward fp32 tanh,alpha:2,beta:3 x=2x4x9x8"),
        (f"{LOG} pool -M 0 --input 2x4x9x8,288x72x8x1 -F 0 -t 1", "pool backward fp32 max x=2x4x9x8 size=3 stride=1"),
        ("pool -W 2x4x9x8,NHWC -F 1 -U 1", "pool forward fp32 max x=2x4x9x8:last size=3 stride=1"),
        (
            f"softmax {IMAGE} -F 1 -L NHWC -A 1.000000 -B 0.000000",
            "softmax forward fp32 plain x=2x4x9x8:last y=2x4x9x8:last dim=1",
        ),
        ("rnn_seq --in_vec 5 -F 1 -b 1", "rnn forward fp32 rnn_tanh steps=10 batch=4 input=5 hidden=32"),
    ],
)
def test_a_line_means_what_miopen_makes_of_it(line, expected):
    assert read(line).counts == {Problem.parse(expected): 1}


def test_a_pool_command_outside_a_log_runs_both_directions():
    assert [problem.direction for problem in read("MIOpenDriver pool -F 0").counts] == ["forward", "backward"]


@pytest.mark.parametrize(
    ("prefix", "flags", "directions"),
    [
        ("", "", "forward backward_data backward_weights"),
        ("", "-F 6", "backward_data backward_weights"),
        ("", "-F 4 -b 1", "backward_weights backward_bias"),
        ("miopenConvolutionForward:", "", "forward"),
        ("miopenConvolutionBackwardData: ./bin/MIOpenDriver", "", "backward_data"),
        ("MIOpen(HIP): miopenFindConvolutionBackwardWeightsAlgorithm: MIOpenDriver", "", "backward_weights"),
        ("miopenConvolutionForward:", "-F 2", "backward_data"),
    ],
)
def test_the_directions_of_a_driver_line(prefix, flags, directions):
    assert [each.direction for each in read(f"{prefix} conv {LAYER} {flags}").counts] == directions.split()


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("MIOpenDriver gemm -n 2", "no gemm primitive"),
        ("convint8x4 -n 2", "no int8x4 type"),
        ("poolint8 -n 2", "no int8 type"),
        ("convint8 -n 2 -F 2", "only the forward convolution in int8"),
        ("convbfp16fp32 -n 2", "no bfp16fp32 type"),
        ("conv -n two", "--batchsize must be an integer, not 'two'"),
        ("conv -n 2 -c", "'-c' is left over"),
        ("conv --in_cast_type fp8", "no --in_cast_type fp8"),
        ("conv -Z 1 -L 4", "no --tensor_vect 1"),
        ("conv --stride 2", "no flag '--stride'"),
        ("softmax -A 2", "no --alpha 2"),
        ("softmax -B 1", "no --beta 1"),
        ("CBAInfer -J 1 -M 0", "no --bnMode 0"),
        ("bnorm --forw 1 -I 1", "is for inference"),
        ("rnn_seq -n 2 -K 3,2,1", "3 lengths for a batch of 2"),
        ("conv -c 4 -g 3", "3 groups do not divide"),
        ("conv -u 0", "must be positive"),
        ("conv -H 2", "the filter spans 3"),
        ("conv -I CHWN", "--in_layout must be one of"),
        ("conv -n 999999999", "past the limit"),
        ("CBAInfer -m 6", "'power' is no activation"),
        ("conv forward bf16 x=1x1x4", "needs x and w"),
        ("conv forward int4 x=1x1x4 w=1x1x1", "one of fp16"),
        ("conv x=1x1x4 w=1x1x1", "must be followed by a direction"),
        ("pool forward fp16 max x=1x1x4 size=2 size=3", "size is given twice"),
        (f"conv forward bf16 x={'9' * 5000}x1x4 w=1x1x1", "too many digits"),
    ],
    ids=lambda text: text[:30],
)
def test_a_line_that_cannot_be_used_says_why(line, cause):
    workload = read(line)
    assert not workload.counts
    assert len(workload.faults) == 1
    assert cause in workload.faults[0]


BASES = "conv CBAInfer CAInfer rnn rnn_seq bnorm pool softmax activ"
WORDS = "-n -c -k -H -y -p -u -l -g -_ -# -Y -m -z -F -b -A -K -D -I -M -B -f 10 0 1 2 3 -1 1. 1,2 trans same nan x"


@given(st.sampled_from(BASES.split()), st.lists(st.tuples(*[st.sampled_from(WORDS.split())] * 2), max_size=3))
def test_any_driver_line_gives_problems_or_one_fault(base, flags):
    workload = read(f"MIOpenDriver {base} -t 1 {' '.join(map(' '.join, flags))}")
    assert len(workload.faults) == (not workload.counts)
    assert all(Problem.parse(str(problem)) == problem for problem in workload.counts)


@pytest.mark.parametrize(("newline", "encoding"), [("\n", "utf-8"), ("\r\n", "utf-8-sig"), ("\r", "latin-1")])
def test_a_log_counts_repeats_and_goes_on_after_a_line_that_it_cannot_use(cli, tmp_path, newline, encoding):
    command = f"MIOpen(HIP): Command [LogCmdConvolution] ./bin/MIOpenDriver conv {LAYER} -F 1"
    lines = [
        '{"époque": 1, "nodes": 4, "note": "MIOpenDriver was built with HIP"}',
        f"[rank0]: conv forward fp32 {PLAIN}  # from MIOpenDriver conv -n 1",
        command,
        "",
        "x" * 2 * MAX_LINE + " " + command,
        "./bin/MIOpenDriver dropout -n 4",
        f"# {command}",
        f"\tconv {LAYER} -F 3 ",
        "./bin/MIOpenDriver dropout -n 4",
        "norm of the gradient: 0.3",
        "pool - closed",
        "python train.py --model conv -n 3",
    ]
    (log := tmp_path / "job.log").write_bytes(newline.join(lines).encode(encoding))
    for source, stdin in (([log], None), (["-"], log.read_bytes()), ([], log.read_bytes())):
        result = cli("explain", "--json", "--target", "sm_80", *source, stdin=stdin)
        found = [(row["problem"], row["count"]) for row in result.rows]
        assert found == [(f"conv forward fp32 {PLAIN}", 3), (f"conv backward_data fp32 {PLAIN}", 1)]
        assert result.stderr.endswith(", line 6: tridnn has no dropout primitive (this line appears 2 times)\n")
        assert result.stderr.count("\n") == 1


def test_a_log_that_is_longer_than_any_graph_is_read_whole(monkeypatch, tmp_path):
    monkeypatch.setattr("tridnn.cli.workload.MAX_JSON_BYTES", 100)
    (log := tmp_path / "job.log").write_text(f"conv {LAYER} -F 1\n" * 9 + "conv -n x")
    workload = read(log)
    assert workload.counts == {Problem.parse(f"conv forward fp32 {PLAIN}"): 9}
    assert workload.faults == [f"{log}, line 10: --batchsize must be an integer, not 'x'"]


def test_a_graph_file_gives_its_fused_problems(cli, tmp_path):
    graph = Graph()
    x, w = (graph.tensor_like(torch.empty(shape, device="meta")) for shape in ((2, 4, 9, 8), (6, 4, 3, 3)))
    graph.output(graph.pointwise("relu_fwd", graph.conv_forward(x, w)))
    (file := tmp_path / "graph").write_text("\n" + graph.to_json(), encoding="utf-8-sig")
    (broken := tmp_path / "broken.json").write_text(graph.to_json()[:-20])
    result = cli("explain", "--json", "--target", "sm_80", broken, file)
    (row,) = result.rows
    assert row["problem"].endswith(f"{PLAIN} activation=relu")
    assert len(row["nodes"]) == 2
    assert "broken.json: the graph is not valid JSON" in result.stderr


def test_explain_names_all_the_nodes_that_share_a_problem(cli, tmp_path):
    graph = Graph()
    z, w = graph.tensor((1, 4, 3, 3)), graph.tensor((4, 4, 1, 1))
    for layer in "ab":
        z = graph.pointwise("relu", graph.conv_forward(z, w, name=f"conv_{layer}"), name=f"relu_{layer}")
    graph.output(z)
    (file := tmp_path / "graph.json").write_text(graph.to_json())
    (row,) = cli("explain", "--json", "--target", "sm_80", file).rows
    assert (row["count"], row["nodes"]) == (2, ["conv_a", "relu_a", "conv_b", "relu_b"])
    text = cli("explain", "--target", "sm_80", file).stdout
    assert row["launches"] == ["igemm_fprop"] and "  launches: igemm_fprop\n" in text
    assert "conv_a + relu_a (fused)" in text
    assert "conv_b + relu_b (fused)" in text


def test_input_with_no_problem_is_an_error(cli, tmp_path):
    assert "neither a file nor a problem" in cli("explain", tmp_path / "missing.log", status=1).stderr
    assert "Is a directory" in cli("explain", tmp_path, status=1).stderr
    assert "found no problem" in cli("tune", stdin="", status=1).stderr
    assert "standard input: no line of it is a problem" in cli("bench", stdin="nothing of note\n", status=1).stderr


@pytest.mark.parametrize(
    ("network", "layers", "multiply_adds"),
    [("resnet50", 53, 4_087_136_256), ("vgg16", 13, 15_346_630_656), ("mobilenet_v2", 52, 299_494_272)],
)
def test_the_networks_have_their_known_sizes(network, layers, multiply_adds):
    step = list(networks.training_step(network, 1, "bf16", channels_last=True))
    assert len(step) == 3 * layers - 1
    assert sum(problem.flops for problem in step if problem.direction == "forward") == 2 * multiply_adds
