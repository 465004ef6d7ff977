"""Small layers that between them reach every branch of every solver, in the text form less the direction."""

from dataclasses import replace

from tridnn.core.epilogue import Epilogue
from tridnn.core.problem import Problem

DIRECTIONS = ("forward", "backward_data", "backward_weights", "backward_bias")

LAYERS = {
    "plain": "bf16 x=2x64x9x7:last w=64x64x3x3:last padding=1",
    "pointwise": "fp16 x=3x136x6x6:last w=72x136x1x1:last bias=72 activation=relu",
    "pointwise channels first": "bf16 x=3x40x6x6 w=24x40x1x1 bias=24 residual=3x24x6x6",
    "pointwise rows": "fp16 x=3x72x9x8 w=136x72x1x1 bias=136 activation=relu",
    "pointwise thin rows": "bf16 x=1x3x88 w=5x3x1",
    "strided": "bf16 x=3x64x10x9:last w=128x64x3x3:last stride=2 padding=1",
    "strided pointwise": "fp16 x=2x64x7x8:last w=64x64x1x1:last stride=2",
    "channels first": "fp16 x=2x40x8x8 w=24x40x3x2 padding=0:1,2:0 scale=24:fp32 bias=24 residual=2x24x7x9",
    "stem": "bf16 x=2x3x17x19:last w=16x3x5x5:last stride=2 padding=2",
    "patches": "fp16 x=2x3x4x32:last w=24x3x2x16:last stride=2,16",
    "thin output": "bf16 x=1x32x9x10:last w=3x32x3x3:last padding=1",
    "thin output in blocks": "bf16 x=1x24x65x64:last w=3x24x3x3:last padding=1 bias=3",
    "thin input in blocks": "fp16 x=1x2x66x63 w=16x2x3x5 stride=2,1 padding=1,0",
    "long and thin": "tf32 x=1x2x4100 w=5x2x6 padding=2 residual=1x5x4099",
    "ragged filters": "bf16 x=2x96x4x8 w=152x96x1x1",
    "dilated past the image": "bf16 x=2x32x6x6:last w=32x32x3x3:last padding=5 dilation=5",
    "stride and dilation": "fp16 x=2x24x41 w=20x24x4 stride=6 dilation=4 padding=3",
    "wide with a long stride": "bf16 x=1x40x67 w=24x40x8 stride=4 padding=2",
    "long stride": "bf16 x=2x24x50 w=8x24x3 stride=11 padding=4",
    "transposed": "bf16 x=2x32x5x4:last w=32x16x4x3:last stride=2 padding=1 output_padding=1,0 transposed bias=16",
    "transposed past its stride": "fp16 x=1x16x9 w=16x8x3 dilation=3 padding=4:1 output_padding=2 transposed",
    "volume": "bf16 x=1x32x5x4x6:last w=16x32x2x3x3:last stride=2,1,1 padding=1 residual=1x16x3x4x6:last",
    "groups": "bf16 x=2x64x5x5:last w=128x32x3x3:last padding=1 groups=2",
    "ragged groups": "fp16 x=2x36x5x5 w=30x12x2x2 groups=3 bias=30 activation=silu",
    "narrow groups": "bf16 x=2x128x6x5:last w=128x4x3x3:last padding=1 groups=32 bias=128",
    "views": "bf16 x=2x32x5x6:1100,1,200,32:misaligned w=16x32x2x2:300,9,4,2 y=2x16x4x5:900,2,200,40:misaligned",
    "flipped": "fp16 x=2x32x6x6:last w=32x32x3x2:last stride=1,2 flip",
    "tf32": "tf32 x=2x40x6x6:last w=72x40x3x3:last padding=1 stride=1,2",
    "tf32 batch": "tf32 x=18x12x5x6 w=20x12x3x2 stride=2,1 dilation=1,2 padding=1",
    "tf32 ragged batch": "tf32 x=35x3x4x5:last w=8x3x3x3:last padding=1",
    "tf32 pointwise": "tf32 x=2x132x5x5:last w=128x132x1x1:last",
    "tf32 rows": "tf32 x=2x40x6x6 w=72x40x1x1 bias=72",
    "tf32 odd rows": "tf32 x=3x10x37 w=6x10x1",
    "tf32 bands": "tf32 x=3x64x13x4:last w=64x32x3x2:last stride=2,1 dilation=2,1 padding=2,1 groups=2",
    "thin pointwise": "bf16 x=2x24x5x5:last w=144x24x1x1:last",
    "squeeze": "bf16 x=19x264x1x1:last w=10x264x1x1:last bias=10 activation=silu",
    "excite": "tf32 x=35x6x1 w=40x6x1 bias=40",
    "even channels": "bf16 x=2x20x5x5:last w=36x20x1x1:last bias=36",
    "long sum": "bf16 x=1x72x3x4 w=64x72x3x3 padding=1 bias=64 residual=1x64x3x4 activation=relu",
    "tf32 thin": "tf32 x=2x2x30 w=5x2x7 padding=3 bias=5",
    "fp32": "fp32 x=2x20x7x6 w=12x20x3x3 stride=2 padding=1",
    "fp64": "fp64 x=2x6x4x5x4 w=6x3x2x2x3 groups=2 padding=1 bias=6 activation=tanh",
    "wider result": "fp16 x=2x32x5x5:last w=32x32x1x1:last y=2x32x5x5:last:fp32",
    "reflect": "bf16 x=2x8x6x5:last w=8x8x3x4:last padding=2,1:3 padding_mode=reflect",
    "replicate": "fp32 x=1x4x9 w=4x2x5 padding=causal padding_mode=replicate groups=2",
    "circular": "fp16 x=1x33x4x4 w=5x33x3x3 padding=1:4,1 stride=2 padding_mode=circular",
    "depthwise": "bf16 x=2x32x9x11:last w=32x1x3x3 padding=1 groups=32 bias=32 residual=2x32x9x11:last",
    "depthwise strided": "fp16 x=2x12x9x10:last w=12x1x5x3 stride=2 padding=2 groups=12",
    "depthwise channels first": "fp32 x=2x3x11x9 w=3x1x3x4 stride=2,1 padding=1 groups=3 bias=3 activation=relu",
    "depthwise multiplier": "bf16 x=1x4x3x5x6:last w=12x1x2x2x3 padding=1 dilation=1,1,2 groups=4",
    "depthwise 31x31": "bf16 x=1x4x17x8:last w=4x1x31x31 padding=15 groups=4",
    "depthwise sequence": "bf16 x=2x3x40:misaligned w=3x1x9 padding=causal groups=3",
    "depthwise 75": "fp16 x=1x2x12 w=2x1x75 padding=37 groups=2",
    "depthwise transposed": "fp64 x=1x6x5x4 w=6x1x4x4 stride=3,2 padding=1 groups=3 transposed",
    "folded norm": "fp16 x=2x32x7x9:last w=72x32x1x1 scale=72 mean=72:fp32 variance=72 residual=2x72x7x9:last",
    "single values": "fp32 x=1x1x1 w=1x1x1",
    "no samples": "bf16 x=0x8x5x5 w=8x8x3x3",
}


def problem_of(layer, direction):
    """Only the forward direction has the whole epilogue, or a result of another dtype."""
    problem = Problem.parse(f"conv forward {LAYERS.get(layer, layer)}")
    if direction == "forward":
        return problem
    adds = direction == "backward_data" and problem.epilogue.residual
    epilogue = Epilogue(residual=problem.x.densified() if adds else None)
    return replace(problem, direction=direction, epilogue=epilogue, y=replace(problem.y, dtype=problem.dtype))


CASES = [
    (layer, direction)
    for layer, text in LAYERS.items()
    for direction in DIRECTIONS
    if not (direction == "backward_data" and "padding_mode" in text)
]
