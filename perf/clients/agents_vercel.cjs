// The Vercel AI SDK, used as in its quick start. `agents_check.py` describes the input and the output.
// This is CommonJS, because only `require` finds packages through NODE_PATH.
const { readFileSync } = require("node:fs");
const { createOpenAI } = require("@ai-sdk/openai");
const { generateText, stepCountIs, tool } = require("ai");
const { z } = require("zod");

const openai = createOpenAI({ baseURL: `${process.argv[2]}/v1`, apiKey: "unused" });

async function run(task) {
  const outcome = { client: "Vercel AI SDK", tool: task.tool, arguments: [] };
  const taskTool = tool({
    description: task.description,
    inputSchema: z.object({ [task.parameter]: z.string() }),
    execute: async ({ [task.parameter]: argument }) => {
      outcome.arguments.push(argument);
      return argument === task.argument ? task.result : "Not found.";
    },
  });
  try {
    const { text } = await generateText({
      model: openai("local"),
      prompt: task.question,
      tools: { [task.tool]: taskTool },
      stopWhen: stepCountIs(4),
      temperature: 0,
      maxOutputTokens: 128,
      maxRetries: 0,
    });
    return { ...outcome, answer: text };
  } catch (error) {
    return { ...outcome, error: String(error) };
  }
}

const tasks = JSON.parse(readFileSync(0, "utf8"));
Promise.all(tasks.map(run)).then((outcomes) => console.log(JSON.stringify(outcomes)));
