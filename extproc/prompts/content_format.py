"""Whether a chat template wants a message's content as a list of parts or as one string.

vLLM decides this from the template's syntax tree: parts, if any loop runs over a message's content. We must decide
the same way, even where that misreads the template.
"""

from collections.abc import Iterator

from jinja2 import nodes


def wants_parts(tree: nodes.Template) -> bool:
    loops = list(tree.find_all(nodes.For))
    lists = _aliases(tree, "messages")
    bindings = [(a.target, a.node) for a in tree.find_all(nodes.Assign)] + [(loop.target, loop.iter) for loop in loops]
    if any(_name(source) in lists and not isinstance(target, nodes.Name) for target, source in bindings):
        return False  # The engine gives up at `set ns.turns = messages` and its like.
    messages = {loop.target.name for loop in loops if _name(loop.iter) in lists and isinstance(loop.target, nodes.Name)}
    if any(_is_content(loop.iter, messages) for loop in loops):
        return True
    in_macros = set()
    for macro in tree.find_all(nodes.Macro):
        parameters = set(_given_content(tree, macro, messages))
        for loop in macro.find_all(nodes.For):
            in_macros.add(id(loop))
            if isinstance(loop.iter, nodes.Name) and loop.iter.name in parameters:
                return True
    outside = [loop.iter for loop in loops if id(loop) not in in_macros]
    return any(isinstance(source, nodes.Name) and source.name == "content" for source in outside)


def _aliases(tree: nodes.Template, name: str) -> set[str]:
    pairs = [(a.target.name, _name(a.node)) for a in tree.find_all(nodes.Assign) if isinstance(a.target, nodes.Name)]
    names = {name}
    while more := {target for target, source in pairs if source in names} - names:
        names |= more
    return names


def _given_content(tree: nodes.Template, macro: nodes.Macro, messages: set[str]) -> Iterator[str]:
    """The macro's parameters to which some call passes a message's content."""
    for call in tree.find_all(nodes.Call):
        if isinstance(call.node, nodes.Name) and call.node.name == macro.name:
            passed = [(parameter.name, value) for parameter, value in zip(macro.args, call.args, strict=False)]
            passed += [(keyword.key, keyword.value) for keyword in call.kwargs]
            yield from (name for name, value in passed if _is_content(value, messages))


def _is_content(node: nodes.Node, messages: set[str]) -> bool:
    match _source(node):
        case nodes.Getattr(node=nodes.Name(name=name), attr="content"):
            return name in messages
        case nodes.Getitem(node=nodes.Name(name=name), arg=nodes.Const(value="content")):
            return name in messages
    return False


def _name(node: nodes.Node) -> str | None:
    source = _source(node)
    return source.name if isinstance(source, nodes.Name) else None


def _source(node: nodes.Node | None) -> nodes.Node | None:
    """Look through filters, tests and slices."""
    match node:
        case nodes.Filter() | nodes.Test() | nodes.Getitem(arg=nodes.Slice()):
            return _source(node.node)
    return node
