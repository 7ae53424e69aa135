import js from "@eslint/js";
import globals from "globals";

const webGpu = { GPUBufferUsage: "readonly", GPUMapMode: "readonly", GPUShaderStage: "readonly" };

export default [
  js.configs.recommended,
  {
    languageOptions: { globals: { ...globals.browser, ...webGpu } },
    rules: {
      eqeqeq: "error",
      "no-eval": "error",
      "prefer-const": "error",
      // Names come from a model, and must stay text.
      "no-restricted-properties": ["error", { property: "innerHTML" }, { property: "outerHTML" }],
    },
  },
];
