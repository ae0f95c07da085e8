"""Estimates how long a schedule of a loop nest takes, from its tree alone.

`footprints` says how much memory a tile touches, `arithmetic` what an innermost loop costs, and `estimate`
adds those up with the threads' share. A search's `CostModel` corrects the estimate from its own trials.
"""
