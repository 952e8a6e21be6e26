# RLOO on the demo's questions, with Python reward functions. Run it from the folder that holds inputs/.
objective: rloo
model_name_or_path: HuggingFaceTB/SmolLM2-135M-Instruct
chat_template: inputs/demo/one-sentence.jinja
dataset_name: inputs/demo/train.jsonl
eval_dataset_name: inputs/demo/held-out.jsonl
output_dir: outputs/demo-rloo

reward_funcs:
  - inputs.reward_functions.brevity
  - inputs.reward_functions.ends_a_sentence
  - inputs.reward_functions.correctness
reward_weights: [1, 0.5, 1]

use_peft: true
lora_target_modules: all-linear
lora_dropout: 0

max_prompt_length: 256
max_completion_length: 32
temperature: 0.7
beta: 0.05
num_generations: 4

learning_rate: 2.0e-4
max_steps: 24
global_batch_size: 16

eval_on_start: true
eval_steps: 8
eval_samples: 160 # Every held-out answer.
logging_steps: 1
save_strategy: "no"
