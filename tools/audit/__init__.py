"""`make audit`: compiles the AMD archs and holds their code objects against what the planners ask of them."""
