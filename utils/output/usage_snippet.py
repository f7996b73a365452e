"""The model card's Python code, which asks the model in the form that it was trained on."""

from pathlib import Path

from utils.data.reading.records import Text
from utils.data.tokenizing.prompt_form import FORMS, PLACE, recall_form, recall_system_prompt
from utils.output.export import ExportJob

# The system prompt may be a text of the data, so the card only says where it is.
_SYSTEM = 'system = tokenizer.init_kwargs["sft_format"]["system"]  # the system prompt of training'


def _load(result: ExportJob, path: str, adapter: Path | None) -> list[str]:
    trust = ", trust_remote_code=True" if result.settings.trust_remote_code else ""
    imports, loader = ["from transformers import AutoModelForCausalLM, AutoTokenizer"], "AutoModelForCausalLM"
    tokenizer = "path"
    if adapter:
        loader = "AutoPeftModel" if result.transformed.loaded.published else "AutoPeftModelForCausalLM"
        imports = [f"from peft import {loader}", "from transformers import AutoTokenizer"]
        if not (adapter / "tokenizer_config.json").exists():
            tokenizer = 'model.peft_config["default"].base_model_name_or_path'
    return [
        *imports,
        "",
        f'path = "{path}"  # from this file\'s folder; or give the name on the Hub',
        f"model = {loader}.from_pretrained(path{trust})",
        f"tokenizer = AutoTokenizer.from_pretrained({tokenizer}{trust})",
    ]


def _encode(result: ExportJob) -> list[str]:
    tokenizer = result.tokenizer
    form = recall_form(tokenizer)[0] or FORMS["chat" if tokenizer.chat_template else "plain"]
    has_system = bool(recall_system_prompt(tokenizer))
    lines = ['prompt = "Your prompt"', *([_SYSTEM] if has_system else [])]
    if form == FORMS["chat"]:
        system = '{"role": "system", "content": system}, ' if has_system else ""
        return [
            *lines,
            f'messages = [{system}{{"role": "user", "content": prompt}}]',
            "inputs = tokenizer.apply_chat_template(",
            '    messages, add_generation_prompt=True, return_dict=True, return_tensors="pt"',
            ")",
        ]
    text = Text(form, "", "{system}").whole_prompt if has_system and form != PLACE else form
    values = "prompt=prompt" + ", system=system" * ("{system}" in text)
    written = "prompt" if text == PLACE else f"{text!r}.format({values})"
    return [*lines, f'inputs = tokenizer({written}, return_token_type_ids=False, return_tensors="pt")']


def usage_snippet(result: ExportJob, path: str, adapter: Path | None) -> str:
    """`adapter` is the saved adapter's folder, or None for the merged model."""
    # An adapter has no generation_config.json to bring its end tokens.
    stops = f", eos_token_id={list(result.stop_token_ids)}" if adapter else ""
    lines = [
        *_load(result, path, adapter),
        "",
        *_encode(result),
        f"output = model.generate(**inputs, max_new_tokens=100, do_sample=False{stops})",
        'print(tokenizer.decode(output[0, inputs["input_ids"].shape[1] :], skip_special_tokens=True))',
    ]
    return "\n".join(lines)
