"""Answers a question with SmolLM2-135M, which is a download of 270 MB.

pip install ".[chat]"
python examples/generate.py "What is the capital of France?"
"""

import sys

import texelrt


def main(question):
    with texelrt.LanguageModel("hf://HuggingFaceTB/SmolLM2-135M-Instruct") as model:
        for piece in model.chat([{"role": "user", "content": question}], temperature=0):
            print(piece, end="", flush=True)
    print()


if __name__ == "__main__":
    main(sys.argv[1]) if len(sys.argv) == 2 else sys.exit(__doc__)
