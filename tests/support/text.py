"""A tiny tokenizer that needs no download. Its words are the numbers below 50, and "7" has the id 10."""

from tokenizers import Tokenizer, models, pre_tokenizers, processors
from transformers import PreTrainedTokenizerFast

START, END, UNKNOWN, FIRST_WORD = 0, 1, 2, 3
CHAT = (
    "{% for turn in messages %}{{ 48 if turn.role == 'user' else 49 }} {{ turn.content }} </s> {% endfor %}"
    "{% if add_generation_prompt %}49 {% endif %}"
)


def save_tokenizer(folder, *, words=range(50), template=None, end="</s>"):
    vocabulary = {token: index for index, token in enumerate(["<s>", "</s>", "<unk>", *map(str, words)])}
    backend = Tokenizer(models.WordLevel(vocabulary, "<unk>"))
    backend.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    backend.enable_padding(length=64, pad_id=UNKNOWN, pad_token="<unk>")  # as some are published
    backend.enable_truncation(4)
    if template:
        backend.post_processor = processors.TemplateProcessing(
            template, special_tokens=[("<s>", START), ("</s>", END)]
        )
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=backend, eos_token=end, chat_template=CHAT)
    tokenizer.save_pretrained(folder)
    return str(folder)


def ids_of(text):
    return [int(word) + FIRST_WORD for word in text.split()]
