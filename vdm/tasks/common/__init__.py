"""What several tasks share: conditioning, adapters, frozen autoencoders and samplers."""
