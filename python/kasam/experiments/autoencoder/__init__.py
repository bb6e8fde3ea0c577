"""The KARA paper's experiments: autoencoders on MNIST and Fashion-MNIST."""
