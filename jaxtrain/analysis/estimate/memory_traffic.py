"""The bytes that a kernel reads from the GPU's memory and writes to it."""

import collections

from jaxtrain.analysis.hlo import Instruction, Module

READ_A_PART = ("dynamic-slice", "slice", "gather")
UPDATE_IN_PLACE = ("dynamic-update-slice", "scatter")


def moved_bytes(module: Module, op: Instruction) -> float:
    """Inside a fusion, intermediate values stay in registers and do not count."""
    return read_bytes(module, op) + written_bytes(module, op)


def read_bytes(module: Module, op: Instruction) -> float:
    fused = module.body(op)
    users: dict[str, list[tuple[Instruction, int]]] = collections.defaultdict(list)
    for user in fused or [op]:
        for position, name in enumerate(user.operands):
            users[name].append((user, position))

    def share_read(value: Instruction) -> float:
        shares = []
        for user, position in users[value.name]:
            if user.opcode in ("bitcast", "convert") and user.name in users:
                shares.append(share_read(user))
            elif position == 0 and user.opcode in READ_A_PART:
                shares.append(user.bytes / max(value.bytes, 1))
            elif position > 0 or user.opcode not in UPDATE_IN_PLACE:
                return 1
        return min(sum(shares), 1)

    inputs = [each for each in fused if each.opcode == "parameter"] if fused else map(module.instructions.get, users)
    return sum(value.bytes * share_read(value) for value in list(inputs) if value)


def written_bytes(module: Module, op: Instruction) -> float:
    operands = [module.instructions[name] for name in op.operands]
    if fused := module.body(op):
        return written_bytes(module, next(each for each in fused if each.is_root))
    if op.opcode in ("tuple", "bitcast"):
        return sum(written_bytes(module, operand) for operand in operands)
    if op.opcode == "dynamic-update-slice":
        return operands[1].bytes
    if op.opcode == "scatter":
        return 2 * operands[-1].bytes  # Each target is read, added to and written.
    return op.bytes
