"""The spaces that a flow can live on."""
