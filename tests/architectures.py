"""Real architectures from `transformers` configs, small by default, with no download."""


def gpt2(**options):
    from transformers import GPT2Config, GPT2LMHeadModel

    small = {"n_layer": 3, "n_embd": 32, "n_head": 2, "n_positions": 32, "vocab_size": 101}
    return GPT2LMHeadModel(GPT2Config(**small | {"bos_token_id": 0, "eos_token_id": 0} | options))


_ENCODER = {"num_hidden_layers": 3, "hidden_size": 32, "num_attention_heads": 2, "intermediate_size": 64}


def bert(**options):
    from transformers import BertConfig, BertForSequenceClassification

    return BertForSequenceClassification(BertConfig(**_ENCODER | {"vocab_size": 101, "num_labels": 3} | options))


def vit(**options):
    from transformers import ViTConfig, ViTForImageClassification

    small = _ENCODER | {"image_size": 16, "patch_size": 4, "num_labels": 3}
    return ViTForImageClassification(ViTConfig(**small | options))
