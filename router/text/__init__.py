"""Templates, tools, grammars and detokenizing: everything that needs the tokenizer."""
