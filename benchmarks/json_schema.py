"""What a JSON schema costs: one batch decoded with no grammar, and the same batch under a schema.

python benchmarks/json_schema.py benchmarks/models/qwen3-8b --tokenizer Qwen/Qwen3-8B

The weights are random, but the tokenizer must be real: a mask's cost depends on the tokens' spellings.
Decode is timed as `eightfold bench` times it, so compiling the schema is not counted.
"""

import argparse
import random
import statistics
import time

from eightfold import LLM, SamplingParams, StructuredOutputsParams

# Its strings and numbers are bounded, so that random weights cannot stay inside one of them.
PERSON = {
    "type": "object",
    "properties": {
        "name": {"type": "string", "maxLength": 40},
        "age": {"type": "integer", "minimum": 0, "maximum": 120},
        "role": {"enum": ["admin", "editor", "viewer"]},
        "tags": {"type": "array", "items": {"type": "string", "maxLength": 16}, "maxItems": 3},
    },
    "required": ["name", "age", "role", "tags"],
    "additionalProperties": False,
}


def seconds(
    llm: LLM, prompts: list[list[int]], schema: StructuredOutputsParams | None, new_tokens: int
) -> float:
    params = SamplingParams(
        temperature=0, max_tokens=new_tokens, ignore_eos=True, detokenize=False, structured_outputs=schema
    )
    start = time.perf_counter()
    outputs = llm.generate(prompts, params, use_tqdm=False)
    elapsed = time.perf_counter() - start
    for output in outputs:
        if len(output.outputs[0].token_ids) != new_tokens:
            raise SystemExit(f"A request ended early: {output.error or output.outputs[0].finish_reason}")
    return elapsed


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("model", help="a folder with its config.json")
    parser.add_argument("--tokenizer", help="a folder or a name on the Hub, if the model has no tokenizer")
    for name, default in {"batch": 64, "input-len": 512, "output-len": 256, "repeats": 3}.items():
        parser.add_argument(f"--{name}", type=int, default=default)
    flags = parser.parse_args()

    llm = LLM(
        flags.model,
        tokenizer=flags.tokenizer,
        hf_overrides={"eos_token_id": None},  # the tokenizer may be another model's, so its own counts
        load_format="dummy",
        enable_prefix_caching=False,
        max_num_seqs=flags.batch,
        max_model_len=flags.input_len + flags.output_len + 1,
    )
    draw = random.Random(0)
    prompts = [draw.choices(range(256), k=flags.input_len) for _ in range(flags.batch)]
    # No output can finish so many people.
    schema = StructuredOutputsParams(json={"type": "array", "items": PERSON, "minItems": flags.output_len})

    def rate(schema: StructuredOutputsParams | None) -> float:
        decode = seconds(llm, prompts, schema, flags.output_len + 1) - seconds(llm, prompts, schema, 1)
        return flags.batch * flags.output_len / decode

    _warm_up, *runs = [(rate(None), rate(schema)) for _ in range(1 + flags.repeats)]
    free, constrained = map(statistics.median, zip(*runs, strict=True))
    print(f"Decode at batch {flags.batch}")
    print(f"no grammar: {free:,.0f} tokens/s")
    print(f"JSON schema: {constrained:,.0f} tokens/s ({constrained / free:.1%})")


if __name__ == "__main__":
    main()
