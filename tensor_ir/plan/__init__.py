"""Planning: bounds, buffers and all legality of a schedule, in plain integers, before any IR."""
