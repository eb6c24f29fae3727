"""A reward for GRPO, which prefers short answers.

mpitrain train --data prompts.h5 --init MODEL --out run --extension reward.py --reward number --reward short
"""

from mpitrain import extend


@extend.reward("short")
def short(completion_ids, **columns):
    return [-len(ids) / 100 for ids in completion_ids]
