"""Train ChainerRL's DQN agent to balance a pole. Plain Chainer code."""

import chainer
import chainerrl
import gym
import numpy as np

STEPS, BALANCED = 6000, 100


def play(env, agent):
    """Return the mean length of ten episodes."""
    steps = 0
    for _ in range(10):
        observation, done = env.reset(), False
        while not done:
            observation, _, done, _ = env.step(agent.batch_act([observation])[0])
            steps += 1
    return steps / 10


def main():
    chainerrl.misc.set_random_seed(0)
    env = chainerrl.wrappers.CastObservationToFloat32(gym.make("CartPole-v0"))
    env.seed(0)
    env.action_space.seed(0)
    q_function = chainerrl.q_functions.FCStateQFunctionWithDiscreteAction(4, 2, 64, 2)
    explorer = chainerrl.explorers.LinearDecayEpsilonGreedy(1, 0.05, 2000, env.action_space.sample)
    agent = chainerrl.agents.DQN(
        q_function,
        chainer.optimizers.Adam().setup(q_function),
        chainerrl.replay_buffer.ReplayBuffer(STEPS),
        gamma=0.99,
        explorer=explorer,
        replay_start_size=200,
        target_update_interval=100,
    )
    # `act` and `act_and_train` call float() on an array of one element, which NumPy 2.4 refuses.
    before = play(env, agent)
    while agent.t < STEPS:
        observation, done = env.reset(), False
        while not done:
            observation, reward, done, _ = env.step(agent.batch_act_and_train([observation])[0])
            agent.batch_observe_and_train([observation], [reward], [done], [False])
    after = play(env, agent)
    print(f"chainerrl DQN on CartPole: episodes last {before:.0f} steps, then {after:.0f}")
    if not (np.isfinite(agent.average_loss) and after >= BALANCED > before):
        raise SystemExit("the agent did not learn")


if __name__ == "__main__":
    main()
