"""The objectives of UNITER and of BERT."""
