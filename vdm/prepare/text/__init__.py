"""From files of text to a corpus: `documents` reads, `splits` divides, and `source` stores."""
