// Which rows the words in a table's filter ask for.

// What else people call an opcode.
const SYNONYMS = [
  [/LINEAR|MATMUL/, "matmul gemm product"],
  [/^CONV/, "convolution"],
  [/POOL/, "pooling"],
];
// As in 8x64, 8 x 64, [8,64] and (8, 64).
const SHAPE = /(?<![^\s])[[(]?\d+(?:\s*[x\u00d7,*]\s*\d+)+\s*[x\u00d7,*]?[\])]?(?![^\s])|[[(]\d+,?[\])]?/g;

const synonymsOf = (name) => SYNONYMS.filter(([pattern]) => pattern.test(name)).map(([, words]) => words);

// A number is never split, so 4/body finds layer4/body, and not 14/body.
function wordPattern(word) {
  const literal = word.replace(/[\\^$.*+?()[\]{}|]/g, "\\$&");
  if (/^\d+$/.test(word)) return new RegExp(`(?<![^\\s/])${word}(?![^\\s/])`);
  return new RegExp((/^\d/.test(word) ? "(?<!\\d)" : "") + literal + (/\d$/.test(word) ? "(?!\\d)" : ""), "i");
}

// A test of `{ words, shapes }`. Every word and shape of the query must be found.
function matcher(query) {
  const shapes = (query.match(SHAPE) ?? []).map((text) => `,${text.match(/\d+/g)},`);
  const patterns = query.replace(SHAPE, " ").split(/\s+/).filter(Boolean).map(wordPattern);
  return (row) => {
    const text = [...row.words, ...row.shapes.flat()].join(" ");
    const hasShape = (wanted) => row.shapes.some((shape) => `,${shape},`.includes(wanted));
    return shapes.every(hasShape) && patterns.every((pattern) => pattern.test(text));
  };
}
