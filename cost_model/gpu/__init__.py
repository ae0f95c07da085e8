"""Gives the analytical estimate and the features of a GPU plan.

estimate  a plan's latency, from the time that each unit of the GPU is busy
work      what one block does in one nest: instructions, accesses, waits and registers
patterns  what a pattern of addresses costs in sectors and bank conflicts
machine   the round figures of a multiprocessor
features  the numbers that describe a plan to the trees
"""
