"""The loop IR as C with vector extensions, for gcc and clang."""
