"""`make audit`: compiles the AMD archs and checks their code objects against what the planners ask of them."""
