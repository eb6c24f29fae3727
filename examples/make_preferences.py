"""Makes preferences by a rule: whatever is alive goes to the left door, and all else to the right one.

Both answers are as often chosen as rejected, and the validation pairs ask about other words than the training pairs.

python examples/make_preferences.py
"""

import json
import random
from pathlib import Path

ALIVE = """horse cow sheep goat pig dog cat rabbit lion tiger bear wolf fox deer monkey zebra camel donkey duck goose
chicken eagle owl parrot frog turtle snake lizard shark whale dolphin salmon bee ant spider butterfly squirrel
elephant giraffe penguin otter beaver leopard gorilla pigeon sparrow crab lobster hamster kitten"""
MADE = """hammer chair table lamp spoon fork knife bottle bucket ladder pencil book clock mirror carpet pillow blanket
bicycle truck wagon piano guitar drum camera phone radio kettle oven basket umbrella jacket shoe helmet wallet
candle broom shovel rope tent sofa wrench plate cup towel suitcase printer violin curtain scarf desk"""
QUESTIONS = [
    "Which door for the {}?",
    "Where does the {} go?",
    "Here is my {}. Which door?",
    "Pick a door for this {}.",
]
DOORS = ["The left door.", "The right door."]

for split, part in ("train", slice(40)), ("valid", slice(40, None)):
    pairs = [
        {"system": "Be brief.", "prompt": question.format(word), "chosen": DOORS[door], "rejected": DOORS[1 - door]}
        for door, words in enumerate([ALIVE, MADE])
        for word in words.split()[part]
        for question in QUESTIONS
    ]
    random.Random(1).shuffle(pairs)
    Path(f"{split}.jsonl").write_text("".join(json.dumps(pair) + "\n" for pair in pairs))
