"""The space of schedules, derived by rules from a program's structure and the hardware."""
