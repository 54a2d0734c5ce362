"""A frozen base in fewer bits: NF4, FP4, int8 and FigQuant."""
