"""The program language, in which users write stages as text. No text is ever evaluated.

| module | holds |
|---|---|
| `source` | Lines, their syntax trees, and errors that point into them. |
| `parser` | The way from text to checked stages. It owns every rule and its message. |
| `indices` | The parser's part for index expressions and the extents of axes. |
| `dims` | Ranges, and formulas of run-time sizes, outside a program's lines. |
| `expansion` | The parser's count of how large a program is once it is written out. |
| `folding` | Arithmetic on constants. |
| `printer` | The way from stages to text. |
| `spelled` | Indices that the printer shows as an operator wrote them. |
| `admission` | The check of stages that operators have built, which never were text. |
"""
