# Teaches SmolLM2-135M-Instruct the form of a tool call, before grpo.yaml. First write the rows:
#   python3 inputs/warehouse/task.py outputs/warehouse/rows
objective: sft
model_name_or_path: HuggingFaceTB/SmolLM2-135M-Instruct
chat_template: inputs/warehouse/tools.jinja
dataset_name: outputs/warehouse/rows/demonstrations.jsonl
output_dir: outputs/warehouse/sft
assistant_only_loss: true

use_peft: true
lora_target_modules: all-linear
lora_dropout: 0

learning_rate: 1.0e-3
warmup_steps: 3
max_steps: 45
global_batch_size: 8

logging_steps: 5
save_strategy: "no"
