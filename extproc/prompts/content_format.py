"""Decides whether a chat template takes a message's content as a list of content parts or as one string.

This is vLLM's `--chat-template-content-format auto`. vLLM searches the template's syntax tree, and passes a list if any
loop runs over a message's content. We must decide the same way, even where that misreads the template.
"""

from collections.abc import Iterator

from jinja2 import nodes


def wants_parts(tree: nodes.Template) -> bool:
    loops = list(tree.find_all(nodes.For))
    list_names = _aliases(tree, "messages")

    # vLLM falls back to a string if the messages are bound to anything but a plain name, as in `set ns.x = messages`.
    bindings = [(loop.target, loop.iter) for loop in loops]
    bindings += [(assignment.target, assignment.node) for assignment in tree.find_all(nodes.Assign)]
    if any(_name(source) in list_names and not isinstance(target, nodes.Name) for target, source in bindings):
        return False

    # The usual case is `for message in messages` around `for part in message.content`.
    message_names = {
        loop.target.name for loop in loops if _name(loop.iter) in list_names and isinstance(loop.target, nodes.Name)
    }
    if any(_is_content(loop.iter, message_names) for loop in loops):
        return True

    # A macro may loop over a parameter to which the template passes a message's content.
    loops_in_macros = set()
    for macro in tree.find_all(nodes.Macro):
        parameters = set(_content_parameters(tree, macro, message_names))
        for loop in macro.find_all(nodes.For):
            loops_in_macros.add(id(loop))
            if isinstance(loop.iter, nodes.Name) and loop.iter.name in parameters:
                return True

    # Outside macros, vLLM takes any variable named `content` for a message's content.
    iterables = [loop.iter for loop in loops if id(loop) not in loops_in_macros]
    return any(isinstance(iterable, nodes.Name) and iterable.name == "content" for iterable in iterables)


def _aliases(tree: nodes.Template, name: str) -> set[str]:
    """`name` and every variable that is assigned from it, directly or through other variables."""
    assignments = [
        (assignment.target.name, _name(assignment.node))
        for assignment in tree.find_all(nodes.Assign)
        if isinstance(assignment.target, nodes.Name)
    ]
    names = {name}
    while True:
        assigned = {target for target, source in assignments if source in names}
        if assigned <= names:
            return names
        names |= assigned


def _content_parameters(tree: nodes.Template, macro: nodes.Macro, message_names: set[str]) -> Iterator[str]:
    """The macro's parameters to which some call passes a message's content."""
    for call in tree.find_all(nodes.Call):
        if isinstance(call.node, nodes.Name) and call.node.name == macro.name:
            passed = [(parameter.name, value) for parameter, value in zip(macro.args, call.args, strict=False)]
            passed += [(keyword.key, keyword.value) for keyword in call.kwargs]
            yield from (name for name, value in passed if _is_content(value, message_names))


def _is_content(node: nodes.Node, message_names: set[str]) -> bool:
    """Whether the expression is `message.content` or `message["content"]`."""
    match _unwrap(node):
        case nodes.Getattr(node=nodes.Name(name=name), attr="content"):
            return name in message_names
        case nodes.Getitem(node=nodes.Name(name=name), arg=nodes.Const(value="content")):
            return name in message_names
    return False


def _name(node: nodes.Node) -> str | None:
    """The variable that the expression reads, if it is one."""
    inner = _unwrap(node)
    return inner.name if isinstance(inner, nodes.Name) else None


def _unwrap(node: nodes.Node | None) -> nodes.Node | None:
    """The expression without the filters, tests and slices that are applied to it."""
    match node:
        case nodes.Filter() | nodes.Test() | nodes.Getitem(arg=nodes.Slice()):
            return _unwrap(node.node)
    return node
