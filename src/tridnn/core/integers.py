"""Integer arithmetic for tiling."""


def cdiv(dividend: int, divisor: int) -> int:
    return -(-dividend // divisor)


def round_up(value: int, multiple: int) -> int:
    return cdiv(value, multiple) * multiple


def power_of_two(value: int, least: int = 1, most: int = 2**63) -> int:
    """The smallest power of two that covers `value`, kept between two others."""
    return min(max(1 << max(value - 1, 0).bit_length(), least), most)


def fitting_tile(size: int, most: int) -> int:
    """The largest power of two, up to `most`, whose tiles overhang `size` by no more than a third or are 16 or less."""
    tile = power_of_two(size, 1, most)
    while tile > 16 and 3 * round_up(size, tile) > 4 * size:
        tile //= 2
    return tile
