"""Lists in a kernel are tuples. `items[0] = x` and `items.append(x)` give the variable a new one."""

import ast

from tilec.errors import CompilationError


def appended_to(node: ast.AST) -> ast.expr | None:
    """The list, if this is a statement that appends to one."""
    match node:
        case ast.Expr(ast.Call(ast.Attribute(items, "append" | "extend"), [_], [])):
            return items
    return None


def changed_name(node: ast.AST) -> ast.Name | None:
    """The variable that this node assigns, deletes, or updates as a list."""
    is_target = isinstance(node, ast.Name | ast.Subscript) and not isinstance(node.ctx, ast.Load)
    changed = node if is_target else appended_to(node)
    while isinstance(changed, ast.Subscript):
        changed = changed.value
    return changed if isinstance(changed, ast.Name) else None


def require_unshared(name: str, function: ast.FunctionDef) -> None:
    """In Python another name for the same list would show the change, and here it would not."""
    is_assigned = is_shared = False
    for node in ast.walk(function):
        is_assigned |= isinstance(node, ast.Name) and node.id == name and isinstance(node.ctx, ast.Store)
        if isinstance(node, ast.Assign):
            names = [each.id for each in (*node.targets, node.value) if isinstance(each, ast.Name)]
            is_shared |= name in names and len(set(names)) > 1
    if is_shared or not is_assigned:
        raise CompilationError(
            f"the list `{name}` may have another name, which would not show this change; change a copy from list(...)"
        )
