"""The header fields that imagecodecs does not expose, above all the tone mapping.

Bit sequences are strings of "0" and "1" in stream order, least significant bit first.
"""

_MAX_HEADER_BYTES = 4096
_SIGNATURE_BITS = 16
_TONE_MAPPING_BITS = 49  # Three half floats and a flag.
_DEFAULT_EXTRA_FIELDS = "000000"  # Upright, with no intrinsic size, preview or animation.
_GREY, _CUSTOM = 1, 2


class Header:
    """The header of a still `codestream` whose only extra channel, if any, is alpha.

    Attributes
    ----------
    is_premultiplied : bool
        Whether the colours are multiplied by alpha.
    has_icc : bool
        Whether an embedded ICC profile defines the colours.
    tone_mapping : str
        The bits of the intensity target and its related fields, or "" if they are the defaults.
    """

    def __init__(self, codestream: bytes) -> None:
        self._codestream = codestream
        self._bits = "".join(f"{byte:08b}"[::-1] for byte in codestream[:_MAX_HEADER_BYTES])
        self._offset = _SIGNATURE_BITS
        self.is_premultiplied, self.has_icc, self.tone_mapping = False, False, ""
        self._skip_size()
        if self._read_bits(1):  # All other fields have their defaults.
            return
        self._extra_fields_offset = self._offset
        if has_extra_fields := self._read_bits(1):
            self._read_bits(3)  # The orientation.
            if self._read_bits(1):  # An intrinsic size follows.
                self._skip_size()
            if self._read_bits(1):
                self._skip_size(is_preview=True)
            self._read_bits(1)  # Whether it is an animation.
        self._skip_bit_depth()
        self._read_bits(1)  # Whether 16-bit buffers suffice.
        if self._read_bits(2) and not self._read_bits(1):  # Alpha with non-default fields.
            self._read_integer()
            self._skip_bit_depth()
            self._read_integer((0, 0, 0, 3))  # The subsampling.
            self._read_bits(8 * self._read_integer((0, 4, 5, 10), (0, 0, 16, 48)))  # The name.
            self.is_premultiplied = bool(self._read_bits(1))
        self._read_bits(1)  # Whether the samples are XYB.
        self._skip_colour_encoding()
        self._tone_mapping_offset = start = self._offset
        if has_extra_fields and not self._read_bits(1):
            self._read_bits(_TONE_MAPPING_BITS)
            self.tone_mapping = self._bits[start : self._offset]

    def replace_tone_mapping(self, tone_mapping: str) -> bytes:
        """Return the codestream, which imagecodecs encoded losslessly, with `tone_mapping`."""
        head = self._bits[: self._tone_mapping_offset]
        if not self.tone_mapping:  # The new fields total 56 bits, so frames stay byte-aligned.
            flag = self._extra_fields_offset
            head = head[:flag] + "1" + _DEFAULT_EXTRA_FIELDS + head[flag + 1 :]
        bits = head + tone_mapping + self._bits[self._offset :]
        start = int(bits[::-1], 2).to_bytes(len(bits) // 8, "little")
        return start + self._codestream[_MAX_HEADER_BYTES:]

    def _read_bits(self, n_bits: int) -> int:
        """Return the next `n_bits` as an unsigned integer."""
        self._offset += n_bits
        return int(self._bits[self._offset - n_bits : self._offset][::-1] or "0", 2)

    def _read_integer(
        self, widths: tuple[int, ...] = (0, 0, 4, 6), bases: tuple[int, ...] = (0, 1, 2, 18)
    ) -> int:
        """Return an integer whose first 2 bits select its width and base; by default an enum."""
        selector = self._read_bits(2)
        return bases[selector] + self._read_bits(widths[selector])

    def _skip_size(self, *, is_preview: bool = False) -> None:
        """Skip a height, and then either an aspect ratio or a width."""
        is_small = self._read_bits(1)
        for is_height in True, False:
            if is_preview:
                self._read_integer((0, 0, 5, 9) if is_small else (6, 8, 10, 12))
            elif is_small:
                self._read_bits(5)
            else:
                self._read_integer((9, 13, 18, 30))
            if is_height and self._read_bits(3):
                return

    def _skip_bit_depth(self) -> None:
        """Skip the bits per sample, and for floats the size of the exponent."""
        is_float = self._read_bits(1)
        self._read_integer((0, 0, 0, 6))
        self._read_bits(4 * is_float)

    def _skip_colour_encoding(self) -> None:
        """Skip the colour space, white point, primaries, transfer function and rendering intent."""
        if self._read_bits(1):
            return
        self.has_icc, is_grey = bool(self._read_bits(1)), self._read_integer() == _GREY
        if self.has_icc:
            return
        for n_coordinates in (2,) if is_grey else (2, 6):
            for _ in range(n_coordinates * (self._read_integer() == _CUSTOM)):
                self._read_integer((19, 19, 20, 21))
        if self._read_bits(1):  # A gamma.
            self._read_bits(24)
        else:
            self._read_integer()
        self._read_integer()
