"""The read-only formats of microscopes: Zeiss CZI, Nikon ND2 and Leica LIF."""
