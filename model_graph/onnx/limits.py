"""Sets the limits on an ONNX model.

They lie well above real models, and keep hostile files cheap to refuse. docs/onnx.md states each.
"""

# These two count subgraphs too, and each call of a function as its whole body. An export of a
# language model with 80 layers has a few tens of thousands of nodes.
NODES = 250_000
LINKS = 1_500_000  # the nodes, with one more for each of their inputs, outputs and attributes

# A model calls the function of a layer once for each layer, so it grows about a hundredfold at most.
INLINING_FACTOR = 1000  # links after inlining, for each link in the file
INLINED_BYTES = 2**28  # that inlining may add to the file
NESTING = 24  # of subgraphs in subgraphs; protocol buffers nest 100 deep, and a subgraph takes 3
CALL_DEPTH = 64  # of functions and subgraphs together; ONNX's inliner recurses on the C stack

RANK = 32  # NumPy 1 has the same limit
ELEMENTS = 2**56  # of one tensor; this keeps ONNX's 64-bit arithmetic on sizes from wrapping around

# Shapes, axes and small masks fit in this many elements. Larger constants are taken as weights.
KNOWN_ELEMENTS = 2048
FOLDED_ELEMENTS = 2**23  # read and written by all constant folding together

# These bound the constants that are computed when a whole model is compiled. Together they may have
# a fixed number of elements, for masks and positions, and some more for each stored one, for weights
# that are dequantized, normalized or transposed in a few steps.
COMPUTED_ELEMENTS = 2**28
COMPUTED_PER_STORED = 16
COMPUTED_TERMS = 2**34  # that one product of constants sums; NumPy takes seconds for this many

FILE_BYTES = 2**31 - 1  # protocol buffers cannot be larger, so larger weights lie in other files
