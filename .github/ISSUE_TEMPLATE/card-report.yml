name: Report from a card
description: Results from a real AMD GPU. They help whether they pass or fail.
title: "Report: "
body:
  - type: textarea
    id: check
    attributes:
      label: vllm-rocm check --json
      description: Paste all of the output. If the install or the import failed, paste that error instead.
      render: json
    validations:
      required: true
  - type: textarea
    id: bench
    attributes:
      label: vllm-rocm bench --json
      description: Paste all of the output, or the error. Run it while nothing else uses the card.
      render: json
  - type: textarea
    id: story
    attributes:
      label: What you ran, and what happened
      description: How you installed torch, and any model or command that gave a wrong or slow result.
