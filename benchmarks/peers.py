"""Translates with an exported or published model in other tools, in batches of similar length."""

import os

import torch
import transformers

transformers.logging.set_verbosity_error()
transformers.logging.disable_progress_bar()


def limit_of(source_ids):
    """mpitrain's longest translation of a source, whose end mark counts."""
    return 2 * len(source_ids) + 16


class Transformers:
    def __init__(self, model, threads, batch):
        torch.set_num_threads(threads)
        self.tokenizer, self.batch = transformers.AutoTokenizer.from_pretrained(model), batch
        self.model = transformers.AutoModelForSeq2SeqLM.from_pretrained(model, dtype=torch.float32)

    def translate(self, lines, beam):
        sources, results = self.tokenizer(lines).input_ids, [""] * len(lines)
        order = sorted(range(len(lines)), key=lambda number: len(sources[number]))
        for start in range(0, len(order), self.batch):
            numbers = order[start : start + self.batch]
            inputs = self.tokenizer.pad({"input_ids": [sources[n] for n in numbers]}, return_tensors="pt")
            search = {"num_beams": beam, "early_stopping": beam > 1, "max_new_tokens": limit_of(sources[numbers[-1]])}
            with torch.inference_mode():
                found = self.model.generate(**inputs, **search)
            for number, ids in zip(numbers, found, strict=True):
                kept = ids[1 : 1 + limit_of(sources[number])]
                text = self.tokenizer.decode(kept, skip_special_tokens=True, clean_up_tokenization_spaces=False)
                results[number] = text.strip()
        return results


class CTranslate2:
    def __init__(self, model, threads, batch, folder, compute_type="float32"):
        import ctranslate2

        ctranslate2.converters.TransformersConverter(os.fspath(model)).convert(os.fspath(folder), force=True)
        self.tokenizer, self.batch = transformers.AutoTokenizer.from_pretrained(model).backend_tokenizer, batch
        self.translator = ctranslate2.Translator(os.fspath(folder), compute_type=compute_type, intra_threads=threads)

    def translate(self, lines, beam):
        sources = [self.tokenizer.encode(line).tokens for line in lines]
        longest = max(map(limit_of, sources))
        found = self.translator.translate_batch(
            sources, beam_size=beam, max_batch_size=self.batch, max_decoding_length=longest
        )
        return [self.tokenizer.decoder.decode(result.hypotheses[0]).strip() for result in found]
