// Writes each word as a file, and answers with the names that fs.watch has reported.
const fs = require("fs");
const heap = Array.from({ length: Number(process.argv[2]) }, (_, i) => ({ i, text: `item ${i}` }));
const seen = new Set();
fs.mkdirSync("watched");
fs.watch("watched", (_, name) => {
  if (seen.has(name)) return;
  if (heap.some((item, i) => item.i !== i)) throw new Error("the heap has changed");
  console.log(JSON.stringify([...seen.add(name)]));
});
require("readline")
  .createInterface({ input: process.stdin })
  .on("line", (word) => fs.promises.writeFile(`watched/${word}`, ""));
