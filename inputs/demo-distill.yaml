# Distils the model that demo.yaml tunes into the untuned one, on the student's own answers to the demo's questions.
# eval_loss is the held-out divergence.
objective: distill
model_name_or_path: HuggingFaceTB/SmolLM2-135M-Instruct
teacher_model_name_or_path: outputs/demo
dataset_name: inputs/demo/train.jsonl
eval_dataset_name: inputs/demo/held-out.jsonl
output_dir: outputs/demo-distill

use_peft: true
lora_target_modules: all-linear
lora_dropout: 0

max_prompt_length: 256
max_completion_length: 32

learning_rate: 5.0e-4
warmup_steps: 2
max_steps: 20
global_batch_size: 16

eval_on_start: true
eval_steps: 10
logging_steps: 1
save_strategy: "no"
