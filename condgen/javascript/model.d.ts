// The types of model.js, which exporting/package.py writes for each model.

export const classes: Record<string, new (values: any, tokenizers: any) => any>;
export const files: Record<string, { url: URL; size?: number; sha256?: string }>;
