"""The maths of Gaussian diffusion, on arrays: z = α·x + σ·ε, and γ = log(σ²/α²) rises with t."""
