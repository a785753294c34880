"""What a traced kernel reads, computes and writes, worked out over ranges of loop trips and never trip by trip."""
