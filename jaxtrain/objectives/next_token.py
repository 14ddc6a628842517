"""The cross-entropy of each next token."""

from jaxtrain.objectives import Objective, register


@register
class NextToken(Objective):
    name = "next_token"
    imitates = True
