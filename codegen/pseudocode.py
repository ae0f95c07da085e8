"""Prints the loop IR as pseudocode, for people to read."""

from collections.abc import Iterator, Sequence

from codegen import ir


def format_module(module: ir.Module) -> str:
    """Gives the module's `bind` and `run` blocks as indented text. An empty one is left out."""
    lines = []
    blocks = [("bind", module.bind)]
    for test, own in module.pieces:
        blocks += [("if", test), ("then run", own)]
    for title, block in (*blocks, ("run", module.run)):
        if block.statements:
            lines += [f"{title}:", *_block(block)]
    return "\n".join(lines)


def _value(value: ir.Value) -> str:
    if isinstance(value, ir.Var):
        return value.name
    return str(list(value.value)) if isinstance(value.value, tuple) else repr(value.value)


def _values(values: Sequence[ir.Value]) -> str:
    return ", ".join(map(_value, values))


def _element(address: ir.Address, mask: ir.Value | None = None) -> str:
    terms = [_value(address.base)]
    if address.offset:
        terms.append(str(address.offset))
    if address.spread:
        terms.append(_value(address.spread))
    element = f"{address.buffer.name}[{' + '.join(terms)}]"
    return f"{element} where {_value(mask)}" if mask else element


def _block(block: ir.Block) -> Iterator[str]:
    lines = [line for statement in block.statements for line in _statement(statement)]
    if block.yields:
        lines.append(f"yield {_values(block.yields)}")
    return ("  " + line for line in lines)


def _statement(statement: ir.Statement) -> Iterator[str]:
    match statement:
        case ir.Let(result, op, arguments, picks):
            chosen = f" {list(picks)}" if picks else ""
            yield f"{result.name}: {result.type} = {op}({_values(arguments)}){chosen}"
        case ir.Load(result, address, mask):
            yield f"{result.name}: {result.type} = {_element(address, mask)}"
        case ir.Store(address, value, mask, stream):
            assignment = f"{_element(address, mask)} = {_value(value)}"
            yield f"stream {assignment}" if stream else assignment
        case ir.Prefetch(address):
            yield f"prefetch {_element(address)}"
        case ir.Fence():
            yield "fence"
        case ir.For(counter, trips, carried, initial, body, results):
            carrying = f" with {_values(carried)} = {_values(initial)}" if carried else ""
            yield f"{_assigned(results)}for {counter.name} in range({_value(trips)}){carrying}:"
            yield from _block(body)
        case ir.If(condition, then, otherwise, results):
            yield f"{_assigned(results)}if {_value(condition)}:"
            yield from _block(then)
            if otherwise.statements or otherwise.yields:
                yield "else:"
                yield from _block(otherwise)
        case ir.Parallel(counter, iterations, threads, body):
            if isinstance(iterations, ir.Block):
                yield from ("count:", *_block(iterations))
            count = "count" if isinstance(iterations, ir.Block) else iterations
            yield f"parallel({threads}) {counter.name} in range({count}):"
            yield from _block(body)
        case ir.Fork(counter, trips, threads, body):
            yield f"parallel({threads}) {counter.name} in range({_value(trips)}):"
            yield from _block(body)
        case ir.Call(body, table):
            yield f"call with the table {', '.join(map(_element, table))}:"
            yield from _block(body)
        case ir.Grid(block, thread, blocks, threads, _, body):
            yield f"block {block.name} in range({blocks}), thread {thread.name} in range({threads}):"
            yield from _block(body)
        case ir.Exit(condition):
            yield f"exit if {_value(condition)}"
        case ir.Intrinsic(results, name, constants, arguments):
            given = [_element(a) if isinstance(a, ir.Address) else _value(a) for a in arguments]
            yield f"{_assigned(results)}{name}{list(constants) or ''}({', '.join(given)})"


def _assigned(results: Sequence[ir.Var]) -> str:
    return f"{_values(results)} = " if results else ""
