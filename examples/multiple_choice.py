"""From a language model's top log-probabilities to answering or handing over.

pip install torch transformers
python examples/multiple_choice.py [answers.jsonl]

SmolLM2 is asked what kind of thing a word names, and only its five likeliest tokens are kept, as an API would give
them. The questions are made up: they show the steps, and say nothing about harder ones. With a path, the answers are
also written there, for `adats compare answers.jsonl`.

It is right on 72 of 100 new questions. Asked for 95%, it answers 79, and all are right. The prompt is the one of four
that served best.
"""

import json
import sys
from pathlib import Path

import numpy as np
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import adats_jax as adats

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
WORDS = {
    "animal": """dog cat horse cow sheep goat pig lion tiger bear wolf fox deer rabbit mouse rat squirrel otter beaver
        badger elephant giraffe zebra camel monkey gorilla whale dolphin shark eagle owl sparrow parrot penguin frog
        toad snake lizard turtle spider beetle moth wasp ant lynx stoat vole shrew tapir okapi ibex gecko newt heron
        finch wren lemur sloth walrus bison hyena jackal ferret hamster donkey llama moose panda koala wombat cheetah
        leopard falcon raven pelican iguana cobra mole hedgehog weasel""",
    "plant": """oak maple pine birch willow cedar elm beech spruce fir rose tulip daisy lily orchid poppy violet fern
        moss ivy cactus bamboo palm clover thistle nettle dandelion lavender jasmine daffodil sunflower holly heather
        aspen poplar alder yew larch juniper magnolia peony dahlia begonia geranium marigold primrose bluebell foxglove
        buttercup sedge reed gorse bracken sycamore hawthorn acacia eucalyptus baobab mistletoe lilac azalea camellia
        hibiscus crocus hyacinth petunia pansy lupin aster zinnia wisteria clematis honeysuckle myrtle laurel cypress
        redwood agave yucca lotus""",
    "tool": """hammer saw drill wrench spanner chisel pliers screwdriver axe shovel spade rake hoe trowel mallet clamp
        vise crowbar scissors knife file rasp awl lathe anvil tongs tweezers ladle whisk grater peeler corkscrew scalpel
        sickle scythe pickaxe hatchet machete shears stapler ruler caliper protractor paintbrush broom mop needle
        thimble sander grinder jigsaw hacksaw chainsaw sledgehammer auger gimlet adze pitchfork wheelbarrow plunger
        spatula sieve funnel forceps syringe razor comb scraper ratchet blowtorch multimeter micrometer bellows winch
        pulley cleaver secateurs nailgun handsaw bradawl""",
    "country": """france spain italy germany poland norway sweden finland greece portugal ireland austria hungary
        romania egypt kenya ghana nigeria morocco ethiopia senegal mali chad togo benin gabon angola zambia china japan
        india nepal bhutan laos vietnam thailand malaysia indonesia mongolia iran iraq oman yemen jordan qatar canada
        mexico cuba haiti panama peru chile brazil bolivia ecuador uruguay paraguay guyana fiji samoa tonga palau malta
        cyprus latvia estonia serbia croatia albania armenia belgium denmark iceland tunisia libya sudan uganda rwanda
        namibia belize""",
}
OPTIONS = list(WORDS)
# Without worked examples, so small a model gives the first option nearly every time.
PROMPT = "Choose animal, plant, tool or country.\nhen: animal\nrussia: country\nfork: tool\nbasil: plant\n{}:"
ACCURACY = 0.95


@torch.inference_mode()
def top_logprobs(prompts: list[str]) -> list[dict[str, float]]:
    """For each prompt, the five likeliest next tokens."""
    tokenizer = AutoTokenizer.from_pretrained(MODEL, padding_side="left")
    model = AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32)
    rows = []
    for start in range(0, len(prompts), 32):
        batch = tokenizer(prompts[start : start + 32], padding=True, return_tensors="pt")
        for values, tokens in zip(*model(**batch, logits_to_keep=1).logits[:, -1].log_softmax(-1).topk(5), strict=True):
            rows.append(dict(zip(map(tokenizer.decode, tokens), values.tolist(), strict=True)))
    return rows


def main(output: Path | None = None) -> dict[str, float]:
    words = np.array([word for kind in OPTIONS for word in WORDS[kind].split()])
    truth = np.array([kind for kind in OPTIONS for _ in WORDS[kind].split()])
    rows = top_logprobs([PROMPT.format(word) for word in words])
    if output is not None:
        lines = ({"word": words[at], "label": truth[at], "top_logprobs": row} for at, row in enumerate(rows))
        output.write_text("".join(json.dumps(line) + "\n" for line in lines))
    logits = adats.from_top_logprobs(rows, OPTIONS)["logits"]
    seen, new = np.split(np.random.default_rng(0).permutation(len(rows)), [220])

    # Language models favour some options whatever the question, so the default method may overrule their choice.
    calibrator = adats.fit(logits[seen], truth[seen])
    print(calibrator.summary)
    options = np.array(OPTIONS)
    own, chosen = (options[scores.argmax(axis=1)] for scores in (logits[new], calibrator.predict_proba(logits[new])))
    is_answered = calibrator.accept(logits[new], accuracy=ACCURACY)
    short_lists = calibrator.predict_set(logits[new], coverage=0.95)
    for row in range(10):
        handed_over = f"hand over; it is {' or '.join(options[short_lists[row]])}"
        print(f"{words[new][row]:>12}: {chosen[row] if is_answered[row] else handed_over}")

    alone = np.mean(own == truth[new])
    answered = is_answered.sum()
    right = (chosen == truth[new])[is_answered].sum()
    print(f"Of {len(new)} new questions, the model alone gets {alone:.0%} right.")
    print(f"Asked to be right {ACCURACY:.0%} of the time, it answers {answered}, and {right} of those are right.")
    return {"alone": alone, "answered": answered, "right": right}


if __name__ == "__main__":
    main(Path(sys.argv[1]) if sys.argv[1:] else None)
