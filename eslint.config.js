import js from "@eslint/js";
import globals from "globals";

export default [
  { ignores: [".venv", "build", "dist", "runs", "condgen-demo"] },
  js.configs.recommended,
  { languageOptions: { globals: globals.browser } },
  { files: ["tests/**", "benchmarks/**"], languageOptions: { globals: globals.node } },
];
