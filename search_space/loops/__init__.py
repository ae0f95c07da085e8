"""The schedules of a loop nest that are worth trying.

`rows` finds one legal loop for some statements, and `growth` builds a whole tree from such loops in a
`style`. `tiling` adds its tiles and threads. `moves` changes a tree a little, and `space` is what a
search uses.
"""
