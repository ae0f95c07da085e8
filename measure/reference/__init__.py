"""Holds the float64 reference, against which every candidate's outputs are checked.

It evaluates the program as it was written, before any rewrite, and shares no code with lowering.

    sampling     chooses which elements to compute
    evaluate     computes them, a stage at a time; start here
    expectation  turns the result into a range for each element, and judges a kernel's output
    bounded      arithmetic that carries an error bound
    functions    each function of the language, in NumPy
    grids        sets of positions, and reading a tensor at them
    recurrence   stages that read their own earlier elements
"""
